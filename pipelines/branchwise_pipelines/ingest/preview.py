"""A recipe's records, made in this process and without Ray, as for `ingest --show`."""

import logging
from collections.abc import Hashable, Iterator
from functools import cache
from itertools import chain, groupby
from typing import TYPE_CHECKING

from branchwise.contract.records import Record
from branchwise.errors import BranchwiseError, InputError
from branchwise_pipelines.ingest.entries import EntryMaker, RowEntry, merge_ratings
from branchwise_pipelines.ingest.options import resolve_here
from branchwise_pipelines.ingest.reviews import check_columns, read_reviews
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.ingest.summary import RowCounts, describe_drop
from branchwise_pipelines.recipe.renames import apply_renames
from branchwise_pipelines.recipe.schema import Recipe

if TYPE_CHECKING:
    from branchwise.rows.truncation import Truncator

# A token is at least a byte, so a record this small fits any backbone, and none has to be loaded.
_SURELY_FITS = 2048
_WARNINGS = 5

logger = logging.getLogger(__name__)


def _entries(recipe: Recipe) -> Iterator[RowEntry]:
    @cache
    def truncator() -> "Truncator":
        from branchwise.rows.truncation import Truncator
        from branchwise_pipelines.recipe.model import describe_model

        try:
            return Truncator(recipe, *describe_model(recipe))
        except InputError as error:  # as an InputError, it would count against the row
            raise BranchwiseError(str(error)) from None

    def measure(record: Record, questions_key: Hashable) -> tuple[int, bool]:
        is_small = len(record.as_json().encode()) <= min(_SURELY_FITS, recipe.max_tokens or _SURELY_FITS)
        if is_small and recipe.layout in (None, "apart"):  # another's context may be a few hundred tokens
            return 0, False
        return 0, truncator().measure(record, questions_key)[1]

    recipe = apply_renames(recipe, recipe.label_map)
    inputs = list_inputs(recipe)
    resolved = resolve_here(recipe, inputs)
    if all(source.questions for source in recipe.sources):  # other sources tell theirs only once read
        ids = {name for source in recipe.sources for name in source.questions}
        check_columns(read_reviews(resolved), ids)
    maker = EntryMaker(resolved, inputs)
    for source, parts in groupby(enumerate(inputs), key=lambda numbered: numbered[1].source):
        entries = chain.from_iterable(maker.entries(index, part.rows(), measure) for index, part in parts)
        if recipe.sources[source].one_row_per_rater:
            yield from merge_ratings(entries, recipe.sources)
        else:
            yield from entries


def kept_entries(recipe: Recipe, count: int | None = None) -> list[RowEntry]:
    """Returns entries in the files' order. A source as a whole is judged only if every row was read."""
    kept: list[RowEntry] = []
    rejects: list[str] = []
    tally = RowCounts()
    for entry in _entries(recipe):
        if entry["fate"] == "kept" and len(kept) == count:
            break
        tally.count([entry])
        if entry["fate"] == "kept":
            kept.append(entry)
        elif entry["fate"] == "rejected":
            rejects.append(describe_drop(entry))
    else:
        tally.check_rejects(recipe)
        tally.check_usable(recipe)
    tally.warn()
    for reject in rejects[:_WARNINGS]:
        logger.warning("Rejected: %s", reject)
    if len(rejects) > _WARNINGS:
        logger.warning("Rejected: %d more rows.", len(rejects) - _WARNINGS)
    return kept


def first_records(recipe: Recipe, count: int) -> list[str]:
    """Returns the first records, each as JSON text."""
    return [entry["record"] for entry in kept_entries(recipe, count)]
