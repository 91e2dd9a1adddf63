"""Opening a run: what it fixes before it trains, and what a resumed run must leave as it was."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from branchwise.artifacts.dataset import Dataset
from branchwise.cluster.resources import Capacity
from branchwise.cluster.sharing import require_shared, require_tracking_server
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.hashing import content_key
from branchwise.contract.json import as_text, find_common_keys
from branchwise.contract.taxonomy import Taxonomy
from branchwise.contract.trained import TrainedQuestion, collect_questions, nearest
from branchwise.errors import InputError, error_prefix
from branchwise.formats.dataset import load_record_fields
from branchwise.formats.manifest import Anchor, Escalation, Lineage, Manifest
from branchwise.lifecycle.escalate import pin_larger_model
from branchwise.lifecycle.records import HELD_OUT, find_dataset, held_out_records
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.family import get_traits
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.quality import thresholds
from branchwise.registry.runs import Run, flatten
from branchwise.registry.versions import Registry
from branchwise.storage import marks
from branchwise.storage.location import STORAGE_VARIABLE, Location, storage
from branchwise.storage.lock import LockCheck
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.ingest.renaming import rename_dataset
from branchwise_pipelines.recipe.model import describe_blend, describe_model
from branchwise_pipelines.recipe.schema import Recipe, RecipeReadouts
from branchwise_pipelines.train.data.augment import list_rewordings
from branchwise_pipelines.train.data.schedule import exact_stages
from branchwise_pipelines.train.driver.draft import out_of_scope_options
from branchwise_pipelines.train.driver.erased import check_none_erased, drop_erased
from branchwise_pipelines.train.driver.promises import SAMPLED_RECORDS, bind_recipe_promises
from branchwise_pipelines.train.driver.taxonomy import TaxonomyChange, note_renames, rename_policies
from branchwise_pipelines.train.reward import load_rewards
from branchwise_pipelines.train.run_folder import V1_NOISE_DRAWS, RunFolder, Setup

MAX_RECORDS = 200_000
# They change the speed, the memory or the safety of a run, and not its weights.
_FREE_TO_CHANGE = {
    "data_root": True,
    "promote_to": True,
    "baseline": True,
    "teacher": {"most_calls", "rate", "actors", "timeout"},
    "train": {
        "workers",
        "pack_tokens",
        "gradient_checkpointing",
        "checkpoint_every",
        "restarts",
        "wait_minutes",
    },
}

logger = logging.getLogger(__name__)


@contextmanager
def open_run(
    recipe: Recipe, resume: str | None, name: str | None, will_evaluate: bool
) -> Iterator[tuple[RunFolder, Run, LockCheck]]:
    """Holds a new run open, or the one to resume."""
    load_rewards(recipe)  # a faulty file is reported before the run begins
    require_shared(storage(), STORAGE_VARIABLE)
    require_tracking_server()
    registry = Registry()
    if resume is None and name:
        resume = RunFolder.read_id(name)
        if resume:
            logger.info("There is a run named %s. It goes on, with the data that it began with.", name)
    # The lease lasts until the run's own folder is locked, and names all that it needs.
    with ExitStack() as stack:
        with marks.leased(recipe.name, f"{resume} {recipe.model_dump_json()}"):
            folder = RunFolder.find(resume) if resume is not None else None
            if folder:
                setup = folder.setup()
                check_unchanged(recipe, setup)
            else:
                setup, tokenizer = set_up(recipe)
            if will_evaluate:
                _check_held_out(recipe.for_model(setup.manifest.spec), setup)
            if folder:
                check_lock = stack.enter_context(folder.locked())
            run = stack.enter_context(registry.run(recipe.name, resume, _describe(setup, name)))
            logger.info("MLflow run: %s", registry.make_link(run) or run.id)
            marks.add(run.id, marks.registry_mark())
            marks.add_to_named(setup.model_dump_json(), run.id)
            if not folder:
                run.log_settings(setup.recipe | {"workers": setup.workers})
                run.log_dataset(recipe.name, setup.dataset, Dataset.at(setup.dataset).manifest())
                setup.manifest.lineage.run_id = run.id
                folder = RunFolder.create(run.id, setup, tokenizer, name)
                check_lock = stack.enter_context(folder.locked())
        try:
            yield folder, run, check_lock
        except KeyboardInterrupt:
            logger.warning("To go on from the last checkpoint, add --resume %s", run.id)
            raise


def _describe(setup: Setup, name: str | None) -> str:
    """Returns what tells the run from the model's others, for its name in MLflow."""
    recipe = Recipe.model_validate(setup.recipe)
    start = setup.manifest.lineage.parent or setup.manifest.spec.backbone.name
    start = start.removeprefix("models:/") if start.startswith("models:/") else Location(start).name
    stages = [
        "head" if stage.is_solved_exactly(setup.manifest.spec) else f"{stage.tune} at lr {stage.lr:g}"
        for stage in recipe.train.stages
    ]
    return ", ".join(filter(None, [name, f"trained from {start}", *stages]))


def set_up(recipe: Recipe) -> tuple[Setup, SafeTokenizer]:
    capacity = Capacity.of_cluster("training")
    workers = capacity.workers(recipe.train.workers, must_fit=True).count
    parent = fetch_model(recipe.start_from) if recipe.start_from else None
    spec, tokenizer = describe_model(recipe, parent)
    recipe = recipe.for_model(spec)
    _mention_ignored_keys(recipe, spec)
    escalation = _escalation(recipe, parent)
    inherits_promises = bool(parent and recipe.keeps_promises_of(parent.manifest))
    recipe = recipe.with_rows_for_promises(inherits_promises or bool(escalation and escalation.promise))
    change = TaxonomyChange(recipe, parent)
    location, data = ingest(change.recipe, model=(spec, tokenizer))
    dataset = Dataset(location).download()
    if not data.counts["train"]:
        raise InputError("The train split is empty. Give a source a `train` file with more rows.")
    if spec.readouts.choice == "leaf" and any(stage.permutation_weight for stage in recipe.train.stages):
        raise InputError("Leaves cannot tell one order from another, so leave out `permutation_weight`.")
    questions = trained_questions(recipe, dataset)
    if taxonomy := change.settle(questions):
        location = rename_dataset(location, taxonomy, recipe.name)
        dataset = Dataset(location).download()
        data = dataset.manifest()
        questions = note_renames(trained_questions(recipe, dataset), taxonomy)
    inherited = parent.manifest.lineage.teachers if parent else []
    lineage = Lineage(dataset=data.fingerprint, teachers=list(dict.fromkeys([*data.taught, *inherited])))
    spec.questions = questions
    keys = find_common_keys(record.state for record in dataset.sample("train", SAMPLED_RECORDS))
    spec.key_order = list(dict.fromkeys([*(spec.key_order or ()), *keys]))
    policies = []
    if parent:
        spec.questions = with_inherited(questions, parent)
        policies = inherited_costs(recipe, questions, rename_policies(parent, Taxonomy(questions)))
        earlier = [*parent.manifest.lineage.earlier_datasets, parent.manifest.lineage.dataset]
        lineage.parent = parent.uri
        lineage.earlier_datasets = list(dict.fromkeys(filter(None, earlier)))
        keeps_others = recipe.train.keeps_other_questions(spec, reads_their_rows=True)
        if not keeps_others and (tasks := _anchored_tasks(recipe, dataset)):
            lineage.anchor = Anchor(model=parent.uri, tasks=tasks)
    spec.blend = describe_blend(recipe, spec, dataset, parent)
    out_of_scope_options(recipe, spec)  # a misspelt one is refused before training
    if recipe.costs:
        records = (record for _, record in islice(dataset.records("train"), SAMPLED_RECORDS))
        held_out = (record for _, record in dataset.records("calibration"))
        policies = thresholds.bind(recipe.costs, chain(records, held_out), policies)
    policies = bind_recipe_promises(recipe, policies, dataset)
    is_only_a_fit = recipe.train.is_only_a_fit(spec)
    if is_only_a_fit and not (recipe.train.workers or capacity.usual("GPU")):
        workers = 1  # a second one would take longer to start than it saves
    setup = Setup(
        recipe=recipe.model_dump(mode="json"),
        workers=workers,
        dataset=str(location),
        replayed=_old_data(recipe, parent, lineage, spec) if parent and recipe.replay else [],
        parent_found_at=parent.checkpoint.folder if parent and parent.checkpoint else None,
        manifest=Manifest(
            name=recipe.name,
            spec=spec,
            weights="none",
            lineage=lineage,
            policies=policies,
            escalation=escalation,
        ),
    )
    if is_only_a_fit and len(recipe.train.stages) == 1 and not parent and data.counts["validation"]:
        setup.manifest.fitted_states = {"weights": ""}  # validation chooses nothing, so it can prove promises
    return setup, tokenizer


def _escalation(recipe: Recipe, parent: ResolvedModel | None) -> Escalation | None:
    if given := recipe.escalate:
        with error_prefix("escalate.to"):
            return pin_larger_model(given.to, given.share, given.accuracy, given.confidence, given.precision)
    if "escalate" in recipe.model_fields_set or not (parent and parent.manifest.escalation):
        return None
    if parent.manifest.takeover:  # the promise was of other weights
        return None
    logger.info("It will escalate to %s, as %s does.", parent.manifest.escalation.to, parent.uri)
    parent.larger()
    return parent.manifest.escalation.unfitted()


def _mention_ignored_keys(recipe: Recipe, spec: ModelSpec) -> None:
    for key, readers in recipe.train.idle_keys().items():
        logger.warning("Warning: `%s` does nothing without `objective: %s`.", key, " or ".join(readers))
    if get_traits(spec).is_encoder and recipe.readouts != RecipeReadouts():
        logger.warning("Warning: `readouts` does nothing on an encoder.")
    if get_traits(spec).embeds_states and any(stage.permutation_weight for stage in recipe.train.stages):
        logger.warning("Warning: `permutation_weight` does nothing in `apart`, where options have no order.")
    if recipe.splits.cross_validate and recipe.splits.calibration and not recipe.can_cross_validate(spec):
        logger.info("This run cannot be cross-validated, so the calibration split is kept.")
    for position in exact_stages(recipe.train, spec):
        logger.info("train.stages.%d is fitted exactly, whatever its epochs, lr and batch_size.", position)


def _anchored_tasks(recipe: Recipe, dataset: Dataset) -> list[str]:
    anchors = {number for number, source in enumerate(recipe.sources) if source.anchor}
    if not anchors:
        return []
    rows = dataset.table("train", ["source", "record"]).to_pylist()
    return sorted({load_record_fields(row["record"])["task"] for row in rows if row["source"] in anchors})


def _old_data(recipe: Recipe, parent: ResolvedModel, lineage: Lineage, spec: ModelSpec) -> list[str]:
    mend = "Ingest the old recipe with --out DIR, and set `replay_from` to DIR."
    folders = list(map(Location.at, recipe.replay_from or ()))
    if not folders:
        for fingerprint in lineage.earlier_datasets:
            if not (found := find_dataset(fingerprint)):
                raise InputError(
                    f"{parent.uri} trained on the data set {fingerprint}, which is not here. {mend}"
                )
            folders.append(found.location)
    if not folders:
        raise InputError(f"{parent.uri} has trained on nothing, so nothing can be replayed. Set replay=0.")
    for folder in folders:
        if not (Dataset(folder).exists() and Dataset(folder).manifest().counts["train"]):
            raise InputError(f"{folder} is not a data set with a train split. {mend}")
    taxonomy = Taxonomy(spec.questions)
    return [
        str(rename_dataset(old, taxonomy, recipe.name, ["train"]))
        for old in drop_erased(folders, recipe.name)
    ]


def _check_held_out(recipe: Recipe, setup: Setup) -> None:
    dataset = setup.fetch_dataset()
    counts = dataset.manifest().counts
    seen = setup.inherited_states()
    if (escalation := setup.manifest.escalation) and not escalation.endpoint:
        seen |= fetch_model(escalation.to).trained_states()
    empty = [split for split in HELD_OUT if not counts[split]]
    stood_in = empty if recipe.can_cross_validate(setup.manifest.spec) else []
    if stood_in:
        logger.info("Cross-validation stands in for the empty splits: %s.", ", ".join(stood_in))
    for split in ("calibration", "test"):
        if split in stood_in:
            continue
        if not counts[split]:
            raise InputError(
                f"The {split} split is empty ({sum(counts.values())} records in all). "
                f"Add rows, raise splits.{split}, or give a source a `{split}` file."
            )
        usable = len(held_out_records(dataset, split, seen))
        why = "have only feedback, or were trained on already"
        if not usable:
            raise InputError(
                f"All the {split} records {why}. Give a source a `{split}` file of new, labelled rows, "
                "or use `branchwise train`."
            )
        if left_out := counts[split] - usable:
            logger.warning("Warning: %d %s records %s, and are left out.", left_out, split, why)


def check_unchanged(recipe: Recipe, setup: Setup) -> None:
    was = _compared(Recipe.model_validate(setup.recipe))
    recipe = recipe.for_model(setup.manifest.spec).with_rows_for_promises(bool(setup.manifest.promises))
    if setup.began_in_version_1:
        for stage in (recipe.train, *recipe.train.stages):
            stage.noise_draws = stage.noise_draws or V1_NOISE_DRAWS
    now = _compared(recipe)
    was["train.workers"] = setup.workers
    now["train.workers"] = recipe.train.workers or setup.workers
    changed = [key for key in was | now if was.get(key) != now.get(key)]
    if changed:
        changes = [f"{key} was {was.get(key)}, not {now.get(key)}" for key in changed]
        raise InputError(
            f"The run began with another recipe: {'; '.join(changes[:3])}. Resume it with the same recipe "
            "and overrides, or start a new run."
        )
    parent = setup.fetch_parent()
    for needed in filter(None, [setup.dataset, parent.folder if parent else None, *setup.replayed]):
        if not Location.at(needed).exists():
            raise InputError(f"The run cannot go on without {needed}. Restore it, or start a new run.")
    check_none_erased(setup)


def _compared(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that a resumed run may not change, with their values."""
    keys = flatten(recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE))  # type: ignore[arg-type]
    for key, value in keys.items():
        # A function goes by its file's name, since each job unpacks it in a folder of its own.
        if value and key.endswith((".reward", ".function")):
            keys[key] = Path(value).name
    return keys


def trained_questions(recipe: Recipe, dataset: Dataset) -> list[TrainedQuestion]:
    count = dataset.manifest().counts["train"]
    texts = dataset.take("train", range(0, count, math.ceil(count / MAX_RECORDS)))
    questions = collect_questions(map(load_record_fields, texts))
    rewordings = list_rewordings(recipe)
    for trained in questions:
        trained.rewordings = list(rewordings.get(as_text(trained.question.instructions), ()))
    return questions


def with_inherited(questions: Sequence[TrainedQuestion], parent: ResolvedModel) -> list[TrainedQuestion]:
    """Returns the questions, then those of the parent's that they do not repeat.

    A question has one layout, so its earlier menus take that of its latest.
    """
    spec = parent.manifest.spec
    latest = [trained.model_copy() for trained in questions]
    for trained in latest:
        before = trained.recall_names(spec.questions or ())
        match = spec.match(before)
        trained.schema_first = bool(match and not trained.varies and spec.is_schema_first(before))
    child = spec.model_copy(update={"questions": latest})
    inherited = []
    taxonomy = Taxonomy(latest)
    for earlier in spec.questions or ():
        if not earlier.varies and taxonomy.find_changed(earlier.question, earlier.id):
            continue  # its callers are answered from the latest menu
        match = nearest(latest, earlier.question)
        if not (match and match.is_same_question and match.trained.varies == earlier.varies):
            inherited.append(earlier)
        elif content_key(match.trained.question) != content_key(earlier.question):
            layout = child.is_schema_first(earlier.question)
            inherited.append(earlier.model_copy(update={"superseded": True, "schema_first": layout}))
    return latest + inherited


def inherited_costs(
    recipe: Recipe, questions: Sequence[TrainedQuestion], parent: ResolvedModel
) -> list[ActionPolicy]:
    """Returns the parent's costs, and copies for the questions that the recipe changed under the same id."""
    policies = {content_key(policy.question): policy for policy in parent.manifest.policies}
    for trained in questions:
        if trained.varies or content_key(trained.question) in policies:
            continue
        alike = parent.questions.find_policies(trained.question)
        namesakes = [policy for policy in parent.manifest.policies if policy.name == trained.id]
        carried = (policy.carry_over(trained.question) for policy in [*alike, *reversed(namesakes)])
        if policy := next(filter(None, carried), None):
            policies[content_key(trained.question)] = policy
            if trained.id not in recipe.costs:
                logger.info("%r has changed, and keeps the costs that it has in %s.", trained.id, parent.uri)
        elif (alike or namesakes) and trained.id not in recipe.costs:
            logger.warning(
                "Warning: the costs of %r in %s do not cover its new menu. Give new ones under `costs`.",
                trained.id,
                parent.uri,
            )
    return list(policies.values())
