"""One pass: plan it from what is new, run it as any recipe is run, and promote its version.

The plan is stored before anything trains, and removed last. So the next pass finishes one that was killed.
"""

import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from glob import has_magic
from pathlib import Path

from branchwise.artifacts.erasures import follow_log
from branchwise.artifacts.ref import CHAMPION, AliasRef
from branchwise.contract.schema import validated
from branchwise.errors import InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise.formats.manifest import LogPosition
from branchwise.formats.takeover import TrafficCase
from branchwise.lifecycle.policy import Policy, load_policy
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.registry.aliases import Aliases
from branchwise.registry.versions import Registry
from branchwise.storage.location import Location, is_uri
from branchwise.storage.private import make_tree_private
from branchwise_pipelines.recipe.load import apply_override
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.retrain import DEFAULT_MIN_NEW, Retraining, student, successor
from branchwise_pipelines.retrain.folder import BUSY, PLAN, TRAFFIC, Memory, Plan, RetrainingFolder
from branchwise_pipelines.retrain.ledger import Ledger, count_needed
from branchwise_pipelines.train.driver.early import connected_to_train
from branchwise_pipelines.train.run_folder import RunFolder

REMEMBERED_PASSES = 100

logger = logging.getLogger(__name__)


class TooLittle(Exception):
    """Its arguments are why a pass would be of no use, and the number of new answers."""


@dataclass(frozen=True)
class Given:
    """The options of `retrain`. Anything that is left out is as in the last pass."""

    decisions: str | None = None
    sheets: Sequence[str] = ()
    policy: Path | None = None
    min_new: int = DEFAULT_MIN_NEW
    overrides: Sequence[str] = ()


def retrain(name: str, given: Given) -> Retraining:
    champion = fetch_model(AliasRef(name, CHAMPION))
    folder = RetrainingFolder(champion.manifest.name)
    with ExitStack() as stack:
        try:
            stack.enter_context(folder.locked())
        except InputError:
            return Retraining(model=champion.uri, outcome="busy", message=BUSY)
        champion = fetch_model(AliasRef(name, CHAMPION))  # the last pass may have ended only just now
        memory = folder.recall()
        policy_file = str(given.policy.resolve()) if given.policy else None
        if plan := folder.find_plan():
            logger.info("Finishing an interrupted pass as it began. Run this again for anything newer.")
        policy_file = policy_file or (plan.then if plan else memory).policy
        policy = load_policy(Path(policy_file) if policy_file else None)
        try:
            plan = plan or _plan(
                champion, folder, memory.model_copy(update={"policy": policy_file}), given, policy
            )
        except TooLittle as reason:
            message, new = reason.args
            return Retraining(model=champion.uri, outcome="too little", message=message, new=new)
        # Before any threshold is tested, so that no later attempt can spend the same risk.
        folder.remember(memory.model_copy(update=plan.then.model_dump(include={"attempts", "times"})))
        try:
            result = _carry_out(plan, folder, policy)
        except InputError:  # it would fail alike every time
            folder.current_pass.remove()
            raise
        folder.remember(plan.then)
        folder.current_pass.remove()
        return result


def _list_sheets(champion: ResolvedModel, memory: Memory, given: Given) -> list[str]:
    """Returns the sheets that were given, now or before, and any of the champion's own recipe."""
    sheets = list(memory.sheets)
    with suppress(InputError):  # its run is elsewhere, or was cleaned away
        recipe = RunFolder.find(str(champion.manifest.lineage.run_id)).setup().recipe
        sheets += [sheet["file"] for sheet in recipe.get("reviewed", ())]
    typed = (file if is_uri(file) else str(Path(file).expanduser().resolve()) for file in given.sheets)
    return list(dict.fromkeys([*filter(lambda file: _is_there(file) or has_magic(file), sheets), *typed]))


def _is_there(sheet: str) -> bool:
    return is_uri(sheet) or any(Path("/").glob(sheet.lstrip("/")))


def _plan(
    champion: ResolvedModel, folder: RetrainingFolder, memory: Memory, given: Given, policy: Policy
) -> Plan:
    manifest = champion.manifest
    earlier = manifest.lineage.read
    location = given.decisions or folder.find_log() or (earlier.log if earlier else None)
    log = DecisionLog.open(location) if location else None
    sheets = _list_sheets(champion, memory, given)
    if not (log or (sheets and not manifest.takeover)):
        raise InputError(
            f"No decision log of {manifest.name} is known. Give --decisions DIR, or serve it with that."
        )
    if log:
        folder.note_log(str(log.root))
        follow_log(log)
        log.files("decisions")  # which stores the journal
    now = datetime.now(UTC)
    attempts = 1 + max(memory.attempts, manifest.takeover.attempt if manifest.takeover else 0)
    times = [*memory.times[-REMEMBERED_PASSES:], now]
    then = memory.model_copy(update={"attempts": attempts, "until": now, "sheets": sheets, "times": times})
    run = f"retrain-{manifest.name[:60]}-{uuid.uuid4().hex[:12]}"
    plan = Plan(
        run=run, recipe={}, new=0, read=LogPosition(log=str(log.root) if log else "", until=now), then=then
    )
    with folder.current_pass.written() as scratch:
        if manifest.takeover and log:
            _plan_student(plan, champion, folder, log, given, scratch)
        else:
            _plan_successor(plan, champion, log, memory, given, policy, scratch)
        plan.recipe |= {"name": manifest.name}
        for override in given.overrides:
            apply_override(plan.recipe, override)
        validated(Recipe, plan.recipe)
        (scratch / PLAN).write_text(plan.model_dump_json(), "utf-8")
        make_tree_private(scratch)
    return plan


def _plan_student(
    plan: Plan,
    champion: ResolvedModel,
    folder: RetrainingFolder,
    log: DecisionLog,
    given: Given,
    scratch: Path,
) -> None:
    manifest, then = champion.manifest, plan.then
    assert manifest.takeover and manifest.escalation
    if given.sheets:
        raise InputError(
            "A student learns from its log alone. Send the answers with `branchwise feedback add`."
        )
    ledger = Ledger.load(folder, manifest.escalation.to)
    ledger.catch_up(log, manifest.name, manifest.takeover)
    plan.new = ledger.count_new(manifest.takeover, then)
    written = student.write_records(manifest, ledger, log, then.attempts, scratch) if plan.new else None
    if not written:
        raise TooLittle(
            f"Too little is new. A question needs {count_needed(manifest.takeover):,} of the teacher's "
            "answers at first, and then about a third more for each pass.",
            plan.new,
        )
    plan.recipe, plan.takeover = written
    plan.teacher = manifest.escalation
    ready = ((key, ledger.questions[key]) for key in ledger.list_ready(manifest.takeover))
    then.taught = {key: (tally.breaches, tally.taught) for key, tally in ready}
    then.outcomes = ledger.outcomes


def _plan_successor(
    plan: Plan,
    champion: ResolvedModel,
    log: DecisionLog | None,
    memory: Memory,
    given: Given,
    policy: Policy,
    scratch: Path,
) -> None:
    empty = [file for file in plan.then.sheets if has_magic(file) and not _is_there(file)]
    for pattern in empty:
        logger.info("No sheet matches %s yet.", pattern)
    news = successor.gather(champion, log, [file for file in plan.then.sheets if file not in empty], memory)
    plan.new, plan.then.reviewed = news.new, news.reviewed
    if news.new < given.min_new:
        raise TooLittle(
            f"Too little is new: {news.new:,} answers, and a pass takes {given.min_new:,} (--min-new).",
            news.new,
        )
    plan.recipe, counts = successor.write_records(champion, news, scratch)
    for split, floor in {"train": 1, "test": 1, **policy.at_least.by_split()}.items():
        if (count := counts[split]) < max(1, floor):  # type: ignore[index]
            raise TooLittle(
                f"Too little is labelled: the {split} split has {count:,}, and needs {max(1, floor):,}.",
                news.new,
            )


def _carry_out(plan: Plan, folder: RetrainingFolder, policy: Policy) -> Retraining:
    recipe = validated(Recipe, plan.recipe | {"data_root": str(folder.current_pass)})
    with connected_to_train(recipe):
        from branchwise.lifecycle.promote import promote_once
        from branchwise_pipelines.retrain.speed import optimise_alike, speed_up_student
        from branchwise_pipelines.run import Terms, register_recipe

        terms = Terms(policy, plan.read)
        if plan.takeover:
            lines = (folder.current_pass / TRAFFIC).read_bytes().splitlines()
            traffic = list(map(TrafficCase.model_validate_json, lines))
            speed_up = partial(speed_up_student, plan.takeover)
            terms = Terms(policy, plan.read, plan.takeover, plan.teacher, traffic, speed_up)
        run, version, verdict = register_recipe(recipe, None, plan.run, terms)
    registry = Registry()
    report = run.report
    parent = fetch_model(recipe.start_from).manifest if recipe.start_from else None
    if parent and (parent.words or parent.precision):
        version, verdict, report = optimise_alike(version, run.dataset, policy) or (version, verdict, report)
    result = Retraining(
        model=version.uri,
        outcome="refused",
        message=f"The gate refuses {version.uri}, so the champion stays.",
        new=plan.new,
        read_until=plan.read.until.isoformat(timespec="seconds"),
        failed_rules=verdict.failed_rules,
        report=report,
    )
    now = fetch_model(AliasRef(version.name, CHAMPION)).manifest
    if Aliases(registry, version.name).is_rolled_back(CHAMPION):
        result.outcome = "held"
        result.message = (
            f"The champion was rolled back, so {version.uri} waits for `branchwise models promote`."
        )
    elif plan.takeover and not now.is_student_of(plan.teacher, plan.takeover.agreement):
        result.message = (
            f"{version.uri} learned from another teacher or for another promise than the champion's."
        )
    elif verdict.passed:
        promote_once(
            registry, version, verdict, CHAMPION, f"Retrained on {plan.new:,} new answers, and passed."
        )
        result.outcome, result.message = "promoted", f"{version.uri} is now the champion."
    if plan.takeover:  # the registry has its own copy, and the next student starts anew
        for location in (run.dataset, run.checkpoint):
            Location.at(location).remove()
    return result
