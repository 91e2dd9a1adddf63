"""A command's DATA: labelled records in any format, or a user's own rows, read by the model's recipe."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from branchwise.artifacts.dataset import JSON_LINES, Dataset
from branchwise.artifacts.ref import AliasRef, BaseRef, FolderRef, VersionRef, parse_ref
from branchwise.contract.records import DEFAULT_TASK, Record
from branchwise.contract.schema import validated
from branchwise.contract.taxonomy import Taxonomy
from branchwise.errors import InputError
from branchwise.lifecycle.menus import fetch_later_taxonomy
from branchwise.lifecycle.records import Data, MappedRows
from branchwise.loading.resolve import fetch_model, find_model
from branchwise.rows.columns import find_missing, list_columns
from branchwise.rows.recipe import ASKING_KEYS
from branchwise.rows.row import Wanted
from branchwise.rows.source import Layout, Source
from branchwise.storage.location import Location
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.ingest.questions import choose_questions, keep_source_keys
from branchwise_pipelines.ingest.renaming import rename_records
from branchwise_pipelines.recipe.load import apply_override
from branchwise_pipelines.recipe.renames import apply_taxonomy
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.stored import LABELLING_KEYS, read_trained_recipe
from branchwise_pipelines.tables.files import DataFile, list_files
from branchwise_pipelines.tables.inputs import Input

logger = logging.getLogger(__name__)


def labelled_data(
    model: str,
    data: str,
    overrides: Sequence[str] = (),
    task: str | None = None,
    taxonomy: Taxonomy | None = None,
    takes_later_names: bool = False,
) -> Data:
    """Returns the records in `data`, or `data` itself if it is a data set or JSON Lines of records.

    Earlier options get their names in `taxonomy`, which by default is the model's.
    """
    if Path(data).is_fifo():  # it can be read only once
        return data
    location = Location.at(data)
    if taxonomy is None:
        is_stored = isinstance(parse_ref(model), AliasRef | VersionRef | FolderRef)
        taxonomy = find_model(model).questions.taxonomy if is_stored else Taxonomy()
    if not overrides and (_is_plain_records(location) or Dataset.find(location)):
        return rename_records(data, taxonomy) if taxonomy else data

    def read(names: Taxonomy) -> MappedRows:
        rows = mapped_rows(model, data, overrides, task, adapt=lambda recipe: apply_taxonomy(recipe, names))
        return MappedRows(rows.name, names.conform_all(rows.records))

    try:
        return read(taxonomy)
    except InputError:
        if takes_later_names and (later := fetch_later_taxonomy(find_model(model))):
            with suppress(InputError):
                return read(later)
        raise


def mapped_rows(
    model: str,
    data: str,
    overrides: Sequence[str],
    task: str | None,
    given: Recipe | None = None,
    adapt: Callable[[Recipe], Recipe] = lambda recipe: recipe,
) -> MappedRows:
    """Reads a file by the given recipe, or else by the model's. `adapt` has the last word on that."""
    layout: dict[str, object] = {}
    for override in overrides:
        if override.partition("=")[0] in Layout.model_fields:
            apply_override(layout, override)
    file = list_files(".", data, any_suffix="format" in layout)[0]
    if _holds_records(file, validated(Layout, layout)):
        source = validated(Source, {"files": data, **layout})
        return _map_rows(data, adapt(Recipe(name=DEFAULT_TASK, sources=[source], tolerated_rejects=0)), model)

    resolved = fetch_model(model)
    trained = read_trained_recipe(resolved.checkpoint)
    if given:
        chosen = choose_questions(given, trained, task, overrides, False)
        return _map_rows(data, adapt(_fit_recipe(data, chosen)), resolved.uri)
    if not (trained and any(source.questions or source.function for source in trained.sources)):
        raise InputError(
            f"{data} is not labelled records, and {resolved.uri} keeps no recipe that would read it. Make "
            "records with `branchwise ingest RECIPE --out DIR`, and give that folder. `review` also takes "
            "--recipe."
        )
    without_layout = keep_source_keys(trained, ASKING_KEYS | LABELLING_KEYS)
    plain = choose_questions(None, without_layout, task, overrides, False)
    try:
        return _map_rows(data, adapt(_fit_recipe(data, plain)), resolved.uri)
    except InputError:
        # It may be laid out as the training files were: with no header, say, or in another encoding.
        as_trained = choose_questions(None, trained, task, overrides, False)
        with suppress(InputError):
            if as_trained != plain:
                return _map_rows(data, adapt(_fit_recipe(data, as_trained)), resolved.uri)
        raise


def _is_plain_records(location: Location) -> bool:
    """Whether this is uncompressed JSON Lines of records, whose own reader names every fault in them.

    A file name that says no format has always meant these.
    """
    if location.is_file():
        files = list_files(".", str(location))
        if files[0].format is None and not files[0].compression:
            with files[0].stream() as stream:
                return b"{" in stream.read(16)
    else:
        names = sorted(name for name in location.names() if name.lower().endswith(JSON_LINES))
        files = list_files(".", str(location / names[0])) if names else []
    if not files or files[0].format != "jsonl" or files[0].compression:
        return False
    keys = Input(files[0], Layout(), Wanted(others=True)).first_values()
    return not keys or isinstance(keys.get("questions"), dict)


def _holds_records(file: DataFile, layout: Layout) -> bool:
    if (layout.format or file.format) not in ("json", "jsonl", "parquet", "arrow"):
        return False
    return isinstance(Input(file, layout, Wanted(others=True)).first_values().get("questions"), dict)


def _fit_recipe(data: str, recipe: Recipe) -> Recipe:
    """Returns a recipe that reads `data`, with the filters and the group for which that has columns."""
    source = recipe.sources[0].model_copy(update={"files": {"test": [data]}, "dataset": None, "sample": {}})
    if isinstance(source.rows_at, dict):
        source.files = {"train": [data]}
    if not source.function:
        file = list_files(".", data, any_suffix=bool(source.format))[0]
        first = Input(file, source, Wanted(source.asking_columns, others=True)).first_values()
        answers = {column for question in source.questions.values() for column in question.answer_columns}
        for column in set(find_missing(first, source.where)) - answers:
            logger.warning("Warning: %s has no column %r, so its rows are not filtered by it.", data, column)
            source.where = {name: condition for name, condition in source.where.items() if name != column}
        if source.group and find_missing(first, list_columns(source.group)):
            source.group = None
    return recipe.model_copy(update={"sources": [source]})


def _map_rows(data: str, recipe: Recipe, model: str) -> MappedRows:
    # A long state is measured with the model's own tokenizer.
    ref = parse_ref(model)
    origin = {"backbone": ref.backbone} if isinstance(ref, BaseRef) else {"start_from": model}
    records = [
        (f"{entry['file']}, line {entry['line']}", Record.model_validate_json(entry["record"]))
        for entry in kept_entries(recipe.model_copy(update=origin))
    ]
    return MappedRows(data, records)
