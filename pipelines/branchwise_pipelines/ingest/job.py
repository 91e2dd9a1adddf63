"""The ingest job: a recipe's sources become a data set, unless one with their fingerprint is there."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from branchwise import __version__, checksums
from branchwise.datasets import MANIFEST, OVERLAPS, REJECTS, SPLITS, DatasetManifest, read_manifest
from branchwise.errors import InputError, suggest
from branchwise.model.spec import ModelSpec
from branchwise.model.tokens import TextEncoder
from branchwise.storage import Place, storage
from branchwise_pipelines.ingest import steps
from branchwise_pipelines.ingest.summary import Tally
from branchwise_pipelines.mapping.function import RowFunction
from branchwise_pipelines.model_spec import describe_model
from branchwise_pipelines.reading.inputs import Input, recipe_inputs
from branchwise_pipelines.recipe import Recipe

_NO_BEARING_ON_DATA: dict[str, object] = {
    **dict.fromkeys(("backbone", "data_root", "seed", "train", "start_from", "replay", "replay_from"), True),
    **dict.fromkeys(("canonical_order", "costs", "promote_to"), True),
    "readouts": {"set_attention"},
    "sources": {"__all__": {"share": True, "function": True, "questions": {"__all__": {"rewordings"}}}},
}
# Raised whenever the same files would give other records, so that an earlier data set is not reused.
_READING_RULES = 2

logger = logging.getLogger(__name__)


def fingerprint(recipe: Recipe, inputs: Sequence[Input], spec: ModelSpec) -> str:
    functions = [RowFunction.named(source.function) if source.function else None for source in recipe.sources]
    parts = [
        __version__,
        _READING_RULES,
        recipe.model_dump(mode="json", exclude=_NO_BEARING_ON_DATA),  # type: ignore[arg-type]
        spec.model_dump(exclude={"set_attention", "canonical_order", "questions"}),
        [function and (function.name, function.code.hex()) for function in functions],
        [(part.name, part.origin.version()) for part in inputs],
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def ingest(
    recipe: Recipe, out: Path | Place | None = None, model: tuple[ModelSpec, TextEncoder] | None = None
) -> tuple[Place, DatasetManifest]:
    """Needs a connection to Ray. An earlier data set at `out` is replaced; anything else there is refused."""
    inputs, (spec, encoder) = recipe_inputs(recipe), model or describe_model(recipe)
    digest = fingerprint(recipe, inputs, spec)
    folder = Place.at(out) if out else storage() / "datasets" / f"{recipe.name}-{digest}"
    if folder.is_file() or not _is_at_most_a_dataset(folder.names()):
        raise InputError(f"{folder} holds something other than a data set. Choose a new or empty folder.")

    if folder.is_whole() and (manifest := read_manifest(folder)).fingerprint == digest:
        logger.info("Nothing has changed, so %s is reused.", folder)
    else:
        logger.info("Ingesting %s%s", ", ".join(p.name for p in inputs[:4]), ", ..." * (len(inputs) > 4))
        resolved = steps.resolve_options(recipe, inputs)
        entries = steps.make_entries(resolved, inputs, spec, encoder)
        with folder.written() as scratch:
            tally = steps.write_splits(entries, scratch)
            _check(tally, recipe, scratch, storage() / "rejects" / f"{recipe.name}-{digest}.jsonl")
            manifest = tally.manifest(digest, recipe, resolved)
            (scratch / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    _report(manifest, folder)
    return folder, manifest


def _is_at_most_a_dataset(names: set[str]) -> bool:
    """A store keeps no empty folder, and may hold an interrupted upload."""
    marks = {MANIFEST, checksums.FILE}
    return not names or (bool(names & marks) and names <= {REJECTS, OVERLAPS, *marks, *SPLITS})


def _check(tally: Tally, recipe: Recipe, scratch: Path, kept_rejects: Place) -> None:
    try:
        tally.check_rejects(recipe)
    except InputError as error:
        kept_rejects.write_bytes((scratch / REJECTS).read_bytes())
        raise InputError(f"{error}\nAll of them are listed in {kept_rejects}.") from None
    tally.check_the_rest(recipe)
    tally.warn()
    for task in set(recipe.splits.held_out_tasks or ()) - tally.tasks:
        raise InputError(
            f"splits.held_out_tasks: no record has the task {task!r}. {suggest(task, sorted(tally.tasks))}"
        )


def _report(manifest: DatasetManifest, folder: Place) -> None:
    logger.info("Records: %s", ", ".join(f"{count:,} {split}" for split, count in manifest.counts.items()))
    notes = {
        "filtered": ("Rows left out by a filter", ""),
        "rejected": ("Warning: bad rows were rejected", f" See {folder / REJECTS}."),
        "overlapping": ("Warning: rows dropped for being in two splits", f" See {folder / OVERLAPS}."),
        "shortened": ("Warning: states shortened to fit", ""),
    }
    for fate, (what, where) in notes.items():
        if count := manifest.total(fate):
            logger.warning("%s: %s.%s", what, f"{count:,}", where)
    for number, source in enumerate(manifest.sources):
        if not source.kept:
            logger.warning("Warning: sources.%d (%s) gave no records.", number, source.task)
    for task, questions in manifest.labels.items():
        for question, splits in questions.items():
            counts = splits.get("train", {})
            if counts and (unseen := [label for label in splits.get("test", {}) if label not in counts]):
                logger.warning(
                    "Warning: in %s, the test split answers %r with %s, which training never does.",
                    task,
                    question,
                    ", ".join(map(repr, unseen[:5])),
                )
            if len(counts) == 1 and sum(counts.values()) > 1:
                logger.warning(
                    "Warning: in %s, the answer to %r is always %r in training.", task, question, *counts
                )
