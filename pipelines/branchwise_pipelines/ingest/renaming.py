"""Data sets and files of records, in a version's own menus and names."""

import json
import logging
from collections.abc import Collection

import pyarrow
import pyarrow.parquet

from branchwise.artifacts.dataset import Dataset, download_records, read_records
from branchwise.contract.records import Record
from branchwise.contract.taxonomy import Taxonomy
from branchwise.formats.dataset import DATASET_MANIFEST, SPLITS, UNLABELLED, Split, load_record
from branchwise.lifecycle.records import Data, MappedRows
from branchwise.storage import checksums, marks
from branchwise.storage.location import Location, storage

logger = logging.getLogger(__name__)


def rename_dataset(
    folder: Location, taxonomy: Taxonomy, name: str, splits: Collection[Split] = SPLITS
) -> Location:
    """Returns a data set of those splits for the model `name`, which is `folder` if no record changes."""
    if not taxonomy:
        return folder
    manifest = Dataset(folder).manifest()
    menus = json.dumps([list(splits), *(known.model_dump(mode="json") for known in taxonomy.changed)])
    manifest.fingerprint = checksums.digest({manifest.fingerprint: menus})[:16]
    copy = storage() / "datasets" / f"{name}-{manifest.fingerprint}"
    if not copy.is_whole():
        dataset = Dataset(folder).download()
        tables = {split: dataset.table(split) for split in splits if manifest.counts[split]}
        renamed = {split: _rename_table(table, taxonomy) for split, table in tables.items()}
        if renamed == tables:
            return folder
        manifest.counts = {split: len(renamed.get(split, ())) for split in SPLITS}
        manifest.labels = {}
        with copy.written() as scratch:
            for split in SPLITS:
                (scratch / split).mkdir()
                if manifest.counts[split]:
                    pyarrow.parquet.write_table(renamed[split], scratch / split / "part.parquet")
            if manifest.unlabelled:
                (scratch / UNLABELLED).write_bytes((dataset.location / UNLABELLED).read_bytes())
            (scratch / DATASET_MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    marks.add(copy.name, marks.registry_mark(), marks.INGESTED)
    return copy


def rename_records(data: str, taxonomy: Taxonomy) -> Data:
    """Returns a command's DATA, which is a data set, one of its splits or JSON Lines, in those names."""
    if found := Dataset.find(data):
        dataset, split = found
        folder = rename_dataset(dataset.location, taxonomy, "renamed")
        return data if folder == dataset.location else str(folder / split if split else folder)
    records = list(read_records(download_records(data), "test"))
    conformed = taxonomy.conform_all(records)
    return data if conformed == records else MappedRows(data, conformed)


def _rename_table(table: pyarrow.Table, taxonomy: Taxonomy) -> pyarrow.Table:
    texts: list[str | None] = []
    left_out = 0
    for cell in table["record"]:
        record = load_record(cell.as_py())
        conformed = taxonomy.conform(record)
        kept = conformed if conformed is record else _without_removed_options(conformed, taxonomy)
        left_out += len(record.questions) - len(kept.questions)
        texts.append(cell.as_py() if kept is record else kept.as_json() if kept.questions else None)
    if left_out:
        logger.warning(
            "Warning: answers are left out because they name a removed option, or say only that an option "
            "was wrong which has since been merged: %s.",
            f"{left_out:,}",
        )
    field = table.schema.field("record")
    column = pyarrow.array(texts, field.type)
    return table.set_column(table.schema.get_field_index("record"), field, column).filter(column.is_valid())


def _without_removed_options(record: Record, taxonomy: Taxonomy) -> Record:
    kept = {
        name: question
        for name, question in record.questions.items()
        if not (known := taxonomy.find_changed(question, name))
        or question.outcomes == known.question.outcomes
    }
    return record.model_copy(update={"questions": kept})
