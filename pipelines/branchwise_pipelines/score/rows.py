"""Answering rows with a loaded model. A bad row gets its reason, and never fails the others."""

from collections.abc import Sequence
from typing import Any

from branchwise.contract.answers import question_warnings, top_of
from branchwise.contract.requests import Request
from branchwise.decider import LoadedModel
from branchwise.errors import InputError
from branchwise.formats.dataset import load_record_fields
from branchwise.model.rendering import Rendered
from branchwise_pipelines.recipe.columns import Values, cell
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.score.output import TOP_PROBABILITY, Scored, Sheet
from branchwise_pipelines.tables.mapping.mapper import Mapper
from branchwise_pipelines.tables.mapping.truncation import Truncator
from branchwise_pipelines.tables.row import Row


class RowScorer:
    """Asks each row the questions of a recipe with one source."""

    def __init__(
        self, loaded: LoadedModel, recipe: Recipe, mapper: Mapper, sheet: Sheet, is_dataset: bool = False
    ) -> None:
        self._loaded = loaded
        self._mapper = mapper
        self._sheet = sheet
        self._is_dataset = is_dataset
        self._truncator = Truncator(recipe, loaded.model.manifest.spec, loaded.engine.renderer.tokenizer)

    def score(self, file: str, rows: Sequence[Row]) -> list[Scored]:
        scored: list[Scored] = []
        asked: dict[int, tuple[Request, Rendered]] = {}
        for number, row in enumerate(rows):
            blank = Scored(file, row.line, {name: _id(row, name) for name in self._sheet.ids})
            try:
                request, read = self._loaded.model.read(self._request(row))
                blank = blank._replace(state=request.state)
                rendered, shortened = self._truncator.fit(read)
                request.state = read.state
                asked[number] = request, rendered
                scored.append(blank._replace(shortened=shortened))
            except InputError as error:
                scored.append(blank._replace(error=self._mapper.reason(error, row)))
        for number, response in zip(asked, self._loaded.answer(list(asked.values())), strict=True):
            kinds = [warning.type for warning in response.x_warnings] + question_warnings(response)
            if rows[number].may_hide_rows:
                kinds.append("quoted_rows")
            warnings = ", ".join(dict.fromkeys(kinds)) or None
            answers = response.model_dump()["answers"]
            if self._sheet.has_top_probability:
                for name, answer in response.answers.items():
                    answers[name][TOP_PROBABILITY] = top_of(answer)[1]
            scored[number] = scored[number]._replace(answers=answers, warnings=warnings)
        return scored

    def _request(self, row: Row) -> Request:
        if self._is_dataset:
            values: Values | None = load_record_fields(row.values["record"])
        else:
            values = self._mapper.values(row, filtered=False)
        if values is None:
            raise InputError("the source's function left the row out.")
        return self._loaded.model.questions.spelled_out(self._mapper.request(values))


def _id(row: Row, name: str) -> Any:
    try:
        return cell(row.values, name)
    except InputError:
        return None
