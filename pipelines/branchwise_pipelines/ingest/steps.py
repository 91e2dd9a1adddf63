"""The ingest's steps on Ray Data. The driver only passes files on, so the nodes need no disk in common."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet
import ray

from branchwise.contract.records import Record
from branchwise.datasets import OVERLAPS, REJECTS, SPLITS
from branchwise.model.spec import ModelSpec
from branchwise.model.tokens import TextEncoder
from branchwise_pipelines.ingest.entries import STORED, EntryMaker, as_table
from branchwise_pipelines.ingest.options import LabelCensus, open_questions
from branchwise_pipelines.ingest.raters import merge_ratings
from branchwise_pipelines.ingest.splits import KEYS, find_shared, overlap_reasons
from branchwise_pipelines.ingest.summary import Tally
from branchwise_pipelines.mapping.fitting import Fitter
from branchwise_pipelines.mapping.mapper import Mapper
from branchwise_pipelines.reading.chunks import as_result, chunks_in, read_chunks, results_of
from branchwise_pipelines.reading.inputs import Input
from branchwise_pipelines.recipe import Recipe

CHUNK_ROWS = 2048
BLOCK_BYTES = 4 * 2**20
RATING_BUCKETS = 64
_WHOLE_BLOCKS: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}


def resolve_options(recipe: Recipe, inputs: Sequence[Input]) -> Recipe:
    mappers, total = [Mapper(recipe, source) for source in recipe.sources], LabelCensus()

    def count_labels(batch: pyarrow.Table) -> pyarrow.Table:
        census = LabelCensus()
        for chunk in chunks_in(batch):
            census.count(inputs[chunk.input], chunk.rows, mappers[inputs[chunk.input].source])
        return as_result(census)

    if chosen := [n for n, part in enumerate(inputs) if open_questions(recipe.sources[part.source])]:
        chunks = read_chunks(inputs, chosen, CHUNK_ROWS, BLOCK_BYTES)
        for census in results_of(chunks.map_batches(count_labels, **_WHOLE_BLOCKS)):
            total.add(census)
    return total.resolved(recipe, inputs)


def make_entries(recipe: Recipe, inputs: Sequence[Input], spec: ModelSpec, encoder: TextEncoder) -> list[Any]:
    """Data sets of entries, held in Ray's object store, which spills to disk."""
    maker = EntryMaker(recipe, inputs)

    def map_rows(batch: pyarrow.Table) -> Iterator[pyarrow.Table]:
        fitter = Fitter(recipe, spec, encoder)

        def measure(record: Record) -> tuple[int, bool]:
            rendered, shortened = fitter.fit(record)
            return rendered.usage_tokens, shortened

        for chunk in chunks_in(batch):
            yield as_table(maker.entries(chunk.input, chunk.rows, measure))

    def with_bucket(table: pyarrow.Table) -> pyarrow.Table:
        buckets = table["item"].fill_null(0).to_numpy() % RATING_BUCKETS
        return table.append_column("bucket", pyarrow.array(buckets))

    def merge(table: pyarrow.Table) -> pyarrow.Table:
        return as_table(merge_ratings(table.to_pylist(), recipe.sources))

    datasets = []
    for by_rater in (False, True):
        chosen = [
            n for n, part in enumerate(inputs) if recipe.sources[part.source].one_row_per_rater == by_rater
        ]
        if not chosen:
            continue
        chunks = read_chunks(inputs, chosen, CHUNK_ROWS, BLOCK_BYTES)
        chunks.context.execution_options.preserve_order = True  # so that rejects are listed in order
        entries = chunks.map_batches(map_rows, **_WHOLE_BLOCKS).materialize()
        if not entries.count():
            continue
        if by_rater:
            buckets = entries.map_batches(with_bucket, **_WHOLE_BLOCKS).groupby("bucket")
            entries = buckets.map_groups(merge, batch_format="pyarrow").materialize()
        datasets.append(entries)
    return datasets


def write_splits(datasets: Sequence[Any], folder: Path) -> Tally:
    """Drops overlaps, writes the rest as Parquet, and lists the dropped rows beside them."""
    total = Tally()
    for split in SPLITS:
        (folder / split).mkdir()
    hashes = [
        ref for data in datasets for ref in data.select_columns(["split", *KEYS.values()]).to_arrow_refs()
    ]
    shared = ray.remote(find_shared).remote(*hashes) if hashes else None

    def write(table: pyarrow.Table) -> pyarrow.Table:
        entries = table.drop_columns("record").to_pylist()
        for row, reason in overlap_reasons(table, ray.get(shared)).items():
            entries[row] |= {"fate": "overlapping", "reason": reason}
        files = {}
        for position, split in enumerate(SPLITS):
            if rows := [n for n, e in enumerate(entries) if e["fate"] == "kept" and e["split"] == position]:
                name = "part-{file_index:05}-{line:010}.parquet".format(**entries[rows[0]])
                pyarrow.parquet.write_table(table.select(STORED.names).take(rows), content := io.BytesIO())
                files[f"{split}/{name}"] = content.getvalue()
        tally = Tally()
        tally.count(entries)
        return as_result((tally, files, [entry for entry in entries if entry["reason"]]))

    with (
        (folder / REJECTS).open("w", encoding="utf-8") as rejects,
        (folder / OVERLAPS).open("w", encoding="utf-8") as overlaps,
    ):
        for data in datasets:
            for tally, files, dropped in results_of(data.map_batches(write, **_WHOLE_BLOCKS)):
                total.add(tally)
                for name, content in files.items():
                    (folder / name).write_bytes(content)
                for entry in dropped:
                    line = json.dumps(
                        {"source": entry["file"], "line": entry["line"], "reason": entry["reason"]},
                        ensure_ascii=False,
                    )
                    print(line, file=rejects if entry["fate"] == "rejected" else overlaps)
    return total
