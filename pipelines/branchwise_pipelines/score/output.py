"""Scored rows as the bytes of a Parquet, CSV or JSON Lines file."""

import io
import json

import pyarrow
import pyarrow.parquet

from branchwise.errors import InputError
from branchwise.scoring.sheet import Scored, Sheet
from branchwise_pipelines.tables.formulas import inert_csv


def encode(sheet: Sheet, scored: Scored, file: str) -> bytes:
    if sheet.format == "parquet":
        buffer = io.BytesIO()
        try:
            table = sheet.table(scored)
            # Probabilities hardly repeat, so a dictionary of them would only cost time and space.
            texts = [column.name for column in table.schema if column.type == pyarrow.string()]
            pyarrow.parquet.write_table(table, buffer, use_dictionary=texts)
        except (pyarrow.ArrowException, OverflowError):
            raise InputError(
                f"{file}: an id is not a 64-bit integer, as the first was. Use --format jsonl."
            ) from None
        return buffer.getvalue()
    columns = sheet.fill(scored)
    if sheet.format == "csv":
        return inert_csv({name: v if isinstance(v, list) else v.to_pylist() for name, v in columns.items()})
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return lines.encode(errors="backslashreplace")
