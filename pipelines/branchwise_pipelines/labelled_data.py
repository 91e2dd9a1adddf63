"""A command's DATA: labelled records in any format, or a user's own rows, read by the model's recipe."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from branchwise.assessment import Data, MappedRows
from branchwise.contract.content import validated
from branchwise.contract.records import DEFAULT_TASK, Record
from branchwise.datasets import MANIFEST, SPLITS
from branchwise.errors import InputError
from branchwise.locate import locate
from branchwise.storage import Place
from branchwise_pipelines.columns import columns_in, missing_from
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.reading.files import DataFile, list_files
from branchwise_pipelines.reading.inputs import Input
from branchwise_pipelines.reading.row import Wanted
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.recipe_file import apply_override
from branchwise_pipelines.score.asking import choose_questions, keeping
from branchwise_pipelines.source import Layout, Source
from branchwise_pipelines.trained_recipe import ASKING_KEYS, LABELLING_KEYS, read_trained_recipe

logger = logging.getLogger(__name__)


def labelled_data(model: str, data: str, overrides: Sequence[str] = (), task: str | None = None) -> Data:
    """`data` itself where it is an ingested data set, or plain JSON Lines of labelled records."""
    if Path(data).is_fifo():  # it can be read only once
        return data
    place = Place.at(data)
    is_dataset = (place / MANIFEST).is_file() or (
        place.name in SPLITS and (place.parent / MANIFEST).is_file()
    )
    if not overrides and (_is_plain_records(place) or (not place.is_file() and is_dataset)):
        return data
    layout: dict[str, object] = {}
    for override in overrides:
        if override.partition("=")[0] in Layout.model_fields:
            apply_override(layout, override)
    file = list_files(".", data, any_suffix="format" in layout)[0]
    if _holds_records(file, validated(Layout, layout)):
        source = validated(Source, {"files": data, **layout})
        return _mapped(data, Recipe(name=DEFAULT_TASK, sources=[source], tolerated_rejects=0), model)

    located = locate(model)
    trained = read_trained_recipe(located.folder)
    if not (trained and any(source.questions or source.function for source in trained.sources)):
        raise InputError(
            f"{data} is not labelled records, and {located.uri} keeps no recipe that would read it. Make "
            "records with `branchwise ingest RECIPE --out DIR`, and give that folder."
        )
    plain = choose_questions(None, keeping(trained, ASKING_KEYS | LABELLING_KEYS), task, overrides, False)
    try:
        return _mapped(data, _fitted_to(data, plain), located.uri)
    except InputError:
        # It may be laid out as the training files were: with no header, say, or in another encoding.
        as_trained = choose_questions(None, trained, task, overrides, False)
        with suppress(InputError):
            if as_trained != plain:
                return _mapped(data, _fitted_to(data, as_trained), located.uri)
        raise


def _is_plain_records(place: Place) -> bool:
    """Their own reader names every fault in them. A name that says no format has always meant these."""
    if place.is_file():
        files = list_files(".", str(place))
        if files[0].format is None and not files[0].compression:
            with files[0].stream() as stream:
                return b"{" in stream.read(16)
    else:
        names = sorted(name for name in place.names() if name.lower().endswith((".jsonl", ".ndjson")))
        files = list_files(".", str(place / names[0])) if names else []
    if not files or files[0].format != "jsonl" or files[0].compression:
        return False
    keys = Input(files[0], Layout(), Wanted(others=True)).first_values()
    return not keys or isinstance(keys.get("questions"), dict)


def _holds_records(file: DataFile, layout: Layout) -> bool:
    if (layout.format or file.format) not in ("json", "jsonl", "parquet", "arrow"):
        return False
    return isinstance(Input(file, layout, Wanted(others=True)).first_values().get("questions"), dict)


def _fitted_to(data: str, recipe: Recipe) -> Recipe:
    """It reads `data`, with the filters and the group for which that has columns."""
    source = recipe.sources[0].model_copy(update={"files": {"test": [data]}, "dataset": None})
    if isinstance(source.rows_at, dict):
        source.files = {"train": [data]}
    if not source.function:
        file = list_files(".", data, any_suffix=bool(source.format))[0]
        first = Input(file, source, Wanted(source.asking_columns, others=True)).first_values()
        answers = {column for question in source.questions.values() for column in question.answer_columns}
        for column in set(missing_from(first, source.where)) - answers:
            logger.warning("Warning: %s has no column %r, so its rows are not filtered by it.", data, column)
            source.where = {name: condition for name, condition in source.where.items() if name != column}
        if source.group and missing_from(first, columns_in(source.group)):
            source.group = None
    return recipe.model_copy(update={"sources": [source]})


def _mapped(data: str, recipe: Recipe, model: str) -> MappedRows:
    # A long state is measured with the model's own tokenizer.
    own = {"backbone": model.removeprefix("base:")} if model.startswith("base:") else {"start_from": model}
    entries = kept_entries(recipe.model_copy(update=own))
    records = [(f"{e['file']}, line {e['line']}", Record.model_validate_json(e["record"])) for e in entries]
    return MappedRows(data, records)
