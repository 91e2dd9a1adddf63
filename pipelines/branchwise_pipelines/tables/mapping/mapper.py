"""One source's rows as labelled records."""

from typing import Any

from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.schema import validated
from branchwise.errors import InputError
from branchwise.formats.dataset import RECORD_FORMAT
from branchwise.rows.columns import Values, cell, evaluate, get_text
from branchwise.rows.reader import RowReader
from branchwise.rows.row import plain
from branchwise.rows.source import Source
from branchwise.rows.values import moment
from branchwise_pipelines.recipe.functions import UserFunction
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.mapping.questions import QuestionReader

NOT_YET_ASKED = "(not yet asked)"
MAX_KNOWN_ANSWERS = 4096
# A record needs a question to be valid, and this one is the quickest to check.
_STAND_IN = {"q": {"type": "noul", "instructions": "?", "label": True}}


class Mapper(RowReader):
    """Turns a source's rows into records too, and runs its function on them."""

    function: "RowFunction | None"
    questions: dict[str, QuestionReader]

    def __init__(self, recipe: Recipe, source: Source) -> None:
        super().__init__(recipe, source)
        self.function = RowFunction.named(source.function) if source.function else None
        self.questions = {
            name: QuestionReader(mapping, self._number, self.observations, recipe.has_unanswered_rows)
            for name, mapping in source.questions.items()
        }
        self._keeps_unanswered = recipe.has_unanswered_rows
        self._task = recipe.name_task(source)
        mappings = source.questions.values()
        self._answer_columns = list(dict.fromkeys(name for each in mappings for name in each.answer_columns))
        self._known_answers: dict[str | None, dict[str, LabelledQuestion]] = {}

    def find_answer_key(self, values: Values) -> str | None:
        """Returns a key that rows share only if they have the same questions and the same answers."""
        if not self.has_fixed_questions:
            return None
        try:
            return repr([cell(values, column) for column in self._answer_columns])
        except InputError:
            return None

    def record(self, values: Values, key: str | None = None) -> Record:
        """Returns the row's record. Those with one `find_answer_key` share their questions' objects."""
        if questions := self._known_answers.get(key):
            document = {"task": self._task, "state": self.state(values), "questions": _STAND_IN}
            record = validated(Record, document | self._extras(values))
            record.questions.clear()
            self.redactor.apply(record)
            record.questions.update(questions)
            return record
        record = self._read_record(values)
        if key and len(self._known_answers) < MAX_KNOWN_ANSWERS:
            self._known_answers[key] = dict(record.questions)
        return record

    def _read_record(self, values: Values) -> Record:
        keeps_unanswered = self._keeps_unanswered
        if self.questions:
            state = self.state(values)
            answers = {name: reader.labelled(values) for name, reader in self.questions.items()}
            keeps_unanswered |= not any(answers.values())  # for the sake of its state
            labelled = {
                name: answer or self.questions[name].asked(values)
                for name, answer in answers.items()
                if answer or keeps_unanswered
            }
            document = {"state": state, "questions": labelled}
        else:
            document = {key: value for key, value in values.items() if value is not None}
        if keeps_unanswered and isinstance(given := document.get("questions"), dict):
            document["questions"] = {name: _mark_unasked(question) for name, question in given.items()}
        record = RECORD_FORMAT.parse(Record, {"task": self._task, **document, **self._extras(values)})
        for name, checked in record.questions.items():
            if checked.is_unanswered and not keeps_unanswered:
                raise InputError(f"questions.{name}: needs a label or a target, or else feedback")
        self.redactor.apply(record)
        return record

    def _extras(self, values: Values) -> dict[str, Any]:
        source = self.source
        extras: dict[str, Any] = {}
        if source.conversation:
            extras["conversation"] = True
        if source.group:
            extras["group"] = get_text(evaluate(values, source.group)) or None
        if source.time and (time := get_text(evaluate(values, source.time))):
            extras["time"] = moment(time, source.time, source.day_first).isoformat()
        if isinstance(source.weight, str):
            extras["weight"] = self._number(cell(values, source.weight), source.weight)
        elif source.weight:
            extras["weight"] = source.weight
        if source.slices:
            extras["slices"] = {column: get_text(cell(values, column)) for column in source.slices}
        return extras


def _mark_unasked(question: Any) -> Any:
    """Marks a question with no answer as one that is still to be asked, which makes it valid."""
    answers = ("label", "target", "feedback")
    if isinstance(question, dict) and all(question.get(key) is None for key in answers):
        return question | {"taught_by": NOT_YET_ASKED}
    return question


class RowFunction(UserFunction):
    """A source's `function`, which turns a row's values into others or leaves the row out."""

    def __call__(self, values: dict[str, Any]) -> dict[str, Any] | None:
        result = self.call(values)
        if not isinstance(result, dict | None):
            raise InputError(f"{self.name}() returned a {type(result).__name__}. Return a dict, or None.")
        try:
            return plain(result)
        except InputError as error:
            raise InputError(f"{self.name}() returned {error}.") from None
