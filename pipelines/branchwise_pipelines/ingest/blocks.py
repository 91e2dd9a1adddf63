"""A block of entries as Parquet files and counts. Only the unusual entries are read one by one."""

import io

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from branchwise.formats.dataset import SPLITS
from branchwise_pipelines.ingest.entries import STORED, RowEntry
from branchwise_pipelines.ingest.splits import overlap_reasons
from branchwise_pipelines.ingest.summary import KEPT_COLUMNS, RowCounts


def write_block(
    table: pyarrow.Table, shared: dict[str, pyarrow.Table]
) -> tuple[RowCounts, dict[str, bytes], list[RowEntry]]:
    """Drops overlaps. Returns the counts, the content of each file by its name, and the dropped entries."""
    overlaps = overlap_reasons(table, shared)
    is_kept = np.array(pyarrow.compute.equal(table["fate"], "kept"))
    is_kept[list(overlaps)] = False
    is_usual = is_kept & np.array(table["observations"].is_null()) & np.array(table["reviewed"].is_null())
    rows = np.flatnonzero(~is_usual)
    entries = dict(zip(rows.tolist(), table.drop_columns("record").take(rows).to_pylist(), strict=True))
    for row, reason in overlaps.items():
        is_a_record = not entries[row].pop("unlabelled")
        if is_a_record:
            entries[row] |= {"fate": "overlapping", "reason": reason}
    tally = RowCounts()
    tally.count(entries.values())
    alike = table.select(KEPT_COLUMNS).filter(is_usual).group_by(KEPT_COLUMNS, use_threads=False)
    for entry in alike.aggregate([([], "count_all")]).to_pylist():
        tally.count_kept(entry, entry["count_all"])
    tally.lengths.update(table["tokens"].filter(is_usual).to_numpy().tolist())

    files = {}
    splits = table["split"].fill_null(-1).to_numpy()
    for position, split in enumerate(SPLITS):
        if stored := table.select(STORED.names).filter(is_kept & (splits == position)):
            name = "part-{file_index:05}-{line:010}.parquet".format(**stored.slice(0, 1).to_pylist()[0])
            content = io.BytesIO()
            pyarrow.parquet.write_table(stored, content)
            files[f"{split}/{name}"] = content.getvalue()
    return tally, files, [entry for entry in entries.values() if entry["reason"]]
