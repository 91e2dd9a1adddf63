"""The rows to choose among: any DATA, with or without labels."""

from collections.abc import Sequence
from functools import partial

from branchwise.artifacts.dataset import Dataset
from branchwise.contract.records import SourcedRecords
from branchwise.formats.dataset import SPLITS
from branchwise.rows.columns import find_missing
from branchwise.rows.row import Wanted
from branchwise_pipelines.ingest.labelled import mapped_rows
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.tables.files import list_files
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.mapping.mapper import NOT_YET_ASKED

_GAPS = {"", "[]"}
_NO_ANSWERS = dict.fromkeys(("label", "votes", "raters", "feedback"))


def _keeping_unlabelled(data: str, given: Recipe | None, recipe: Recipe) -> Recipe:
    """Returns a recipe that needs no labels: a column of them may have gaps, or be missing."""
    recipe = recipe.model_copy(deep=True)
    recipe.teacher = Teacher(model=NOT_YET_ASKED)
    if given:
        recipe.reviewed = given.reviewed
        recipe.tolerated_rejects = given.tolerated_rejects
    source = recipe.sources[0]
    source.time = source.weight = source.slices = None
    if source.function or not source.questions:
        return recipe
    file = list_files(".", data, any_suffix=bool(source.format))[0]
    first = Input(file, source, Wanted(source.asking_columns, others=True)).first_values()
    for name, question in source.questions.items():
        missing = find_missing(first, question.answer_columns)
        for column in question.answer_columns:
            condition = source.where.get(column)
            only_drops_gaps = condition and condition.none_of and set(condition.none_of) <= _GAPS
            if only_drops_gaps or (condition and missing):
                del source.where[column]
        if missing:
            source.questions[name] = question.model_copy(update=_NO_ANSWERS)
    return recipe


def read_rows(
    model: str, data: str, overrides: Sequence[str], task: str | None, recipe: Recipe | None
) -> SourcedRecords:
    """Returns the records. A question with no real label has `taught_by`."""
    if ingested := Dataset.find(data):
        dataset, split = ingested
        here = dataset.download()
        return [pair for name in ([split] if split else SPLITS) for pair in here.records(name)]
    adapt = partial(_keeping_unlabelled, data, recipe)
    return mapped_rows(model, data, overrides, task, recipe, adapt).records
