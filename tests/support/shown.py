"""Small recipes over files made on the spot, and their records as `ingest --show` gives them."""

import csv
import io

import openpyxl
import pyarrow.parquet

from branchwise.contract.records import Record
from branchwise.contract.schema import validated
from branchwise_pipelines.ingest.preview import first_records
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.starter.recipe import starter_recipe


def table(rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def make_recipe(folder, files, *sources, **settings):
    """A source that names no files reads the first."""
    write_files(folder, files)
    sources = [
        source if "dataset" in source else {"files": next(iter(files)), **source} for source in sources
    ]
    return validated(Recipe, {"name": "t", "data_root": folder, "sources": sources, **settings})


def make_records(folder, files, *sources, **settings):
    return shown(make_recipe(folder, files, *sources, **settings))


def shown(recipe):
    return [Record.model_validate_json(line) for line in first_records(recipe, 10**6)]


def start_records(folder, files, location=None, **choices):
    """The records of the recipe that `init` writes, by default for the first file."""
    write_files(folder / "data", files)
    recipe = starter_recipe(str(folder / "data" / (location or next(iter(files)))), **choices)
    (folder / "recipe.yaml").write_text(recipe)
    return shown(load_recipe(folder / "recipe.yaml"))
