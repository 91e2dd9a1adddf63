"""The ingest job on Ray Data: a recipe's sources become a data set, unless that one is there already.

Every file passes through the driver, so the nodes need no disk in common.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow
import ray

from branchwise import __version__
from branchwise.artifacts.dataset import Dataset
from branchwise.errors import InputError, suggest
from branchwise.formats.dataset import (
    DATASET_MANIFEST,
    OVERLAPS,
    REJECTS,
    SPLITS,
    UNLABELLED,
    DatasetManifest,
)
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.rows.truncation import Truncator
from branchwise.storage import checksums, marks
from branchwise.storage.location import Location, storage
from branchwise_pipelines.cluster.chunks import parse_chunks
from branchwise_pipelines.cluster.ray_data import PerProcess, as_result, read_chunks, read_results
from branchwise_pipelines.cluster.small_data import combine, read_if_small
from branchwise_pipelines.ingest import strata
from branchwise_pipelines.ingest.blocks import write_block
from branchwise_pipelines.ingest.entries import (
    NO_REAL_LABEL,
    EntryMaker,
    as_table,
    find_erasures,
    merge_ratings,
)
from branchwise_pipelines.ingest.options import LabelCensus, open_questions
from branchwise_pipelines.ingest.reviews import check_all_found, check_columns, read_reviews, sheet_inputs
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.ingest.splits import COLUMNS, find_shared
from branchwise_pipelines.ingest.summary import RowCounts
from branchwise_pipelines.ingest.teaching import TaughtEntries, teach
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.renames import apply_renames
from branchwise_pipelines.recipe.schema import LATER_KEYS, Recipe
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.mapping.mapper import Mapper, RowFunction
from branchwise_pipelines.teacher.answerer import Answerer
from branchwise_pipelines.teacher.asking import make_answerer

_NO_BEARING_ON_DATA: dict[str, object] = {
    **dict.fromkeys(("backbone", "data_root", "seed", "train", "start_from", "replay", "replay_from"), True),
    **dict.fromkeys(("canonical_order", "costs", "promote_to"), True),
    **LATER_KEYS,
    "readouts": {"set_attention"},
    "splits": {"cross_validate"},
    "sources": {
        "__all__": {"share": True, "anchor": True, "function": True, "questions": {"__all__": {"rewordings"}}}
    },
}
# Raised whenever the same files would give other records, so that an earlier data set is not reused.
_READING_RULES = 3

CHUNK_ROWS = 2048
BLOCK_BYTES = 4 * 2**20
RATING_BUCKETS = 64
_WHOLE_BLOCKS: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}

logger = logging.getLogger(__name__)


def fingerprint(
    recipe: Recipe, inputs: Sequence[Input], spec: ModelSpec, teacher: Answerer | None = None
) -> str:
    functions = [RowFunction.named(source.function) if source.function else None for source in recipe.sources]
    settings = recipe.model_dump(mode="json", exclude=_NO_BEARING_ON_DATA)  # type: ignore[arg-type]
    if not recipe.splits.stratify:  # so that a data set from a release without the key is still reused
        del settings["splits"]["stratify"]
    parts = [
        __version__,
        _READING_RULES,
        settings,
        spec.model_dump(exclude={"set_attention", "canonical_order", "questions", "layers", "probes"}),
        [(function.name, function.version) if function else None for function in functions],
        [(part.name, part.origin.version()) for part in inputs],
    ]
    if teacher:
        parts.append([teacher.key, teacher.settings.weight, teacher.settings.ignore_warnings])
    if recipe.reviewed:
        parts.append([sheet.origin.version() for sheet in sheet_inputs(recipe)])
    if erasures := find_erasures(inputs):
        parts.append(erasures.digest())
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def ingest(
    recipe: Recipe, out: Path | Location | None = None, model: tuple[ModelSpec, SafeTokenizer] | None = None
) -> tuple[Location, DatasetManifest]:
    """Returns the data set's folder and manifest. Needs a connection to Ray.

    An earlier data set at `out` is replaced; anything else there is refused.
    """
    if out:
        return _ingest(recipe, out, model)
    with marks.leased(recipe.name):
        folder, manifest = _ingest(recipe, None, model)
        marks.add(folder.name, marks.registry_mark(), marks.INGESTED)
    return folder, manifest


def _ingest(
    recipe: Recipe, out: Path | Location | None, model: tuple[ModelSpec, SafeTokenizer] | None
) -> tuple[Location, DatasetManifest]:
    recipe = apply_renames(recipe, recipe.label_map)
    inputs = list_inputs(recipe)
    spec, tokenizer = model or describe_model(recipe)
    recipe = recipe.for_model(spec)
    teacher = make_answerer(recipe.teacher) if recipe.teacher else None
    digest = fingerprint(recipe, inputs, spec, teacher)
    kept_rejects = storage() / "rejects" / f"{recipe.name}-{digest}.jsonl"
    if out:
        _check_destination(Location.at(out))

    @cache
    def read() -> tuple[Recipe, list[Any]]:
        names = ", ".join(part.name for part in inputs[:4])
        logger.info("Ingesting %s%s", names, ", ..." if len(inputs) > 4 else "")
        resolved = resolve_options(recipe, inputs)
        entries = make_entries(resolved, inputs, spec, tokenizer)
        return resolved, stratify(entries) if recipe.splits.stratify else entries

    def write(entries: Sequence[Any], scratch: Path) -> RowCounts:
        tally = write_splits(entries, scratch)
        _check(tally, read()[0], scratch, kept_rejects)
        return tally

    def check_and_teach(scratch: Path) -> tuple[RowCounts, TaughtEntries | None]:
        _, entries = read()
        tally = write(entries, scratch)  # before a teacher's time is spent
        tally.warn()
        return tally, teach(entries, recipe, teacher) if tally.has_taught else None

    taught = None
    if teacher and teacher.settings.url:
        # An endpoint may have become another model, or now answer a row that it failed on.
        with TemporaryDirectory() as temporary:
            _, taught = check_and_teach(Path(temporary))
        if taught:
            digest = hashlib.sha256(f"{digest} {taught.digest}".encode()).hexdigest()[:16]
    folder = Location.at(out) if out else storage() / "datasets" / f"{recipe.name}-{digest}"
    _check_destination(folder)

    manifest = Dataset(folder).manifest() if folder.is_whole() else None
    if manifest and manifest.fingerprint == digest:
        logger.info("Nothing has changed, so %s is reused.", folder)
    else:
        with folder.written() as scratch:
            if not taught:
                tally, taught = check_and_teach(scratch)
            if taught:
                tally = write(taught.entries, scratch)
            manifest = tally.manifest(digest, recipe, read()[0])
            manifest.taught = taught.counts if taught else {}
            text = manifest.model_dump_json(indent=2)
            (scratch / DATASET_MANIFEST).write_text(text + "\n", encoding="utf-8")
    _report(manifest, folder)
    return folder, manifest


def _check_destination(folder: Location) -> None:
    """It must be empty or hold only a data set's files, perhaps from an interrupted upload.

    Not all have to be there, since a store keeps no empty folder.
    """
    signs = {DATASET_MANIFEST, checksums.FILE}
    ours = {REJECTS, OVERLAPS, UNLABELLED, *signs, *SPLITS}
    if folder.is_file() or ((names := folder.names()) and not (names & signs and names <= ours)):
        raise InputError(f"{folder} holds something other than a data set. Choose a new or empty folder.")


def _check(tally: RowCounts, recipe: Recipe, scratch: Path, kept_rejects: Location) -> None:
    try:
        tally.check_rejects(recipe)
    except InputError as error:
        kept_rejects.write_bytes((scratch / REJECTS).read_bytes())
        raise InputError(f"{error}\nAll of them are listed in {kept_rejects}.") from None
    reviews = read_reviews(recipe)
    if not tally.review_faults:  # whose rows, and so whose questions, were not counted
        check_columns(reviews, tally.questions.union(*(source.questions for source in recipe.sources)))
    tally.check_usable(recipe)
    check_all_found(reviews, tally.reviewed, recipe.tolerated_rejects)
    if unknown_tasks := set(recipe.splits.held_out_tasks or ()) - tally.tasks:
        task = unknown_tasks.pop()
        raise InputError(
            f"splits.held_out_tasks: no record has the task {task!r}. {suggest(task, sorted(tally.tasks))}"
        )


def _report(manifest: DatasetManifest, folder: Location) -> None:
    logger.info("Records: %s", ", ".join(f"{count:,} {split}" for split, count in manifest.counts.items()))
    for teacher, count in manifest.taught.items():
        logger.info("Questions answered by %r: %s.", teacher, f"{count:,}")
    notes = {
        "filtered": ("Rows left out by a filter", ""),
        "rejected": ("Warning: bad rows were rejected", f" See {folder / REJECTS}."),
        "overlapping": ("Warning: rows dropped for being in two splits", f" See {folder / OVERLAPS}."),
        "shortened": ("Warning: states shortened to fit", ""),
    }
    for fate, (what, where) in notes.items():
        if count := manifest.total(fate):
            logger.warning("%s: %s.%s", what, f"{count:,}", where)
    if manifest.unlabelled:
        logger.info("States of rows with no label, kept for training: %s.", f"{manifest.unlabelled:,}")
    for number, source in enumerate(manifest.sources):
        if not source.kept:
            logger.warning("Warning: sources.%d (%s) gave no records.", number, source.task)
    for task, questions in manifest.labels.items():
        for question, splits in questions.items():
            counts = splits.get("train", {})
            if NO_REAL_LABEL in counts:
                continue
            unseen = [label for label in splits.get("test", {}) if label not in (*counts, NO_REAL_LABEL)]
            if counts and unseen:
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


def _read(recipe: Recipe, inputs: Sequence[Input], chosen: Sequence[int]) -> Any:
    """Returns the inputs' chunks. Merging raters takes Ray Data's shuffle, and users' code its processes."""
    needs_ray = any(source.one_row_per_rater or source.function for source in recipe.sources)
    if not needs_ray and (small := read_if_small(inputs, chosen, CHUNK_ROWS)):
        return small
    chunks = read_chunks(inputs, chosen, CHUNK_ROWS, BLOCK_BYTES)
    chunks.context.execution_options.preserve_order = True  # so that rejects are listed in order
    return chunks


def resolve_options(recipe: Recipe, inputs: Sequence[Input]) -> Recipe:
    mappers = [Mapper(recipe, source) for source in recipe.sources]
    total = LabelCensus()

    def count_labels(batch: pyarrow.Table) -> pyarrow.Table:
        census = LabelCensus()
        for chunk in parse_chunks(batch):
            census.count(inputs[chunk.input], chunk.rows, mappers[inputs[chunk.input].source])
        return as_result(census)

    chosen = [index for index, part in enumerate(inputs) if open_questions(recipe.sources[part.source])]
    if chosen:
        chunks = _read(recipe, inputs, chosen)
        for census in read_results(chunks.map_batches(count_labels, **_WHOLE_BLOCKS)):
            total.add(census)
    return total.resolved(recipe, inputs)


def make_entries(
    recipe: Recipe, inputs: Sequence[Input], spec: ModelSpec, tokenizer: SafeTokenizer
) -> list[Any]:
    """Returns Ray data sets of entries, held in Ray's object store, which spills to disk."""
    maker = EntryMaker(recipe, inputs)
    truncator = PerProcess(partial(Truncator, recipe, spec, tokenizer))

    def map_rows(batch: pyarrow.Table) -> Iterator[pyarrow.Table]:
        for chunk in parse_chunks(batch):
            yield as_table(maker.entries(chunk.input, chunk.rows, truncator.get().measure))

    def with_bucket(table: pyarrow.Table) -> pyarrow.Table:
        buckets = table["item"].fill_null(0).to_numpy() % RATING_BUCKETS
        return table.append_column("bucket", pyarrow.array(buckets))

    def merge(table: pyarrow.Table) -> pyarrow.Table:
        return as_table(merge_ratings(table.to_pylist(), recipe.sources))

    are_by_rater = [recipe.sources[part.source].one_row_per_rater for part in inputs]
    datasets = []
    for by_rater in (False, True):
        chosen = [index for index, is_by_rater in enumerate(are_by_rater) if is_by_rater == by_rater]
        if not chosen:
            continue
        entries = _read(recipe, inputs, chosen).map_batches(map_rows, **_WHOLE_BLOCKS).materialize()
        if not entries.count():
            continue
        if by_rater:
            buckets = entries.map_batches(with_bucket, **_WHOLE_BLOCKS).groupby("bucket")
            entries = buckets.map_groups(merge, batch_format="pyarrow").materialize()
        datasets.append(entries)
    return datasets


def stratify(datasets: Sequence[Any]) -> list[Any]:
    """Returns the entries with new splits for those that a hash had placed."""
    dealt = combine(strata.deal, datasets, strata.COLUMNS)

    def restate(table: pyarrow.Table) -> pyarrow.Table:
        return strata.with_splits(table, ray.get(dealt))

    return [data.map_batches(restate, **_WHOLE_BLOCKS).materialize() for data in datasets]


def write_splits(datasets: Sequence[Any], folder: Path) -> RowCounts:
    """Drops overlaps, writes the rest as Parquet, and lists the dropped rows beside them."""
    total = RowCounts()
    for split in SPLITS:
        shutil.rmtree(folder / split, ignore_errors=True)
        (folder / split).mkdir()
    shared = combine(find_shared, datasets, COLUMNS) if datasets else None

    def write(table: pyarrow.Table) -> pyarrow.Table:
        return as_result(write_block(table, ray.get(shared)))

    with (
        (folder / REJECTS).open("w", encoding="utf-8") as rejects,
        (folder / OVERLAPS).open("w", encoding="utf-8") as overlaps,
    ):
        for data in datasets:
            for tally, files, dropped in read_results(data.map_batches(write, **_WHOLE_BLOCKS)):
                total.add(tally)
                for name, content in files.items():
                    (folder / name).write_bytes(content)
                for entry in dropped:
                    drop = {"source": entry["file"], "line": entry["line"], "reason": entry["reason"]}
                    file = rejects if entry["fate"] == "rejected" else overlaps
                    print(json.dumps(drop, ensure_ascii=False), file=file)
    if total.unlabelled:
        (folder / UNLABELLED).write_text(f"[{','.join(total.unlabelled.values())}]", encoding="utf-8")
    return total
