"""Reading filled-in review sheets, and giving their answers to the records that they were made from.

A row is known by its key alone, so it does not matter what a spreadsheet has done to its text.
"""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, cast

from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.requests import Question
from branchwise.contract.schema import validated
from branchwise.contract.trained import menu_of
from branchwise.errors import InputError, error_prefix, suggest
from branchwise_pipelines.recipe.columns import fold, text_of
from branchwise_pipelines.recipe.question import QuestionMapping
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.source import Layout
from branchwise_pipelines.tables.files import list_files
from branchwise_pipelines.tables.formulas import as_it_was
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.mapping.observations import Observations
from branchwise_pipelines.tables.mapping.questions import QuestionReader
from branchwise_pipelines.tables.mapping.values import is_missing, number
from branchwise_pipelines.tables.row import Wanted

Part = Literal["teach", "random", "check"]
"""Why a row is in a sheet: it would teach much, it was drawn at random, or its label looks wrong."""

KEY = "review key"
SUGGESTED = " suggested"
_KEY = re.compile(r"(teach|random|check)-([0-9a-f]{16})")
_EXAMPLES = 5

logger = logging.getLogger(__name__)


def review_key(part: Part, state_hash: int) -> str:
    return f"{part}-{state_hash.to_bytes(8, 'big', signed=True).hex()}"


def answers_to(question: Question) -> list[str]:
    """Returns each outcome as a sheet writes it."""
    return ["no", "yes"] if question.type == "noul" else menu_of(question)


class FilledCell(NamedTuple):
    value: Any
    place: str


@dataclass
class Review:
    """What the sheets say of one state."""

    part: Part
    place: str
    answers: dict[str, FilledCell] = field(default_factory=dict)
    """By the column's name, folded."""

    def apply(self, record: Record) -> None:
        """Replaces the record's answers. One to a question that it lacks is for another record."""
        for name, question in record.questions.items():
            if filled := self.answers.get(fold(name)):
                with error_prefix(filled.place):
                    label = _label(question, name, filled.value)
                answer = {"label": label, "target": None, "feedback": None, "taught_by": None}
                record.questions[name] = question.model_copy(update=answer)

    def answers_some_of(self, record: Record) -> bool:
        return not self.answers.keys().isdisjoint(map(fold, record.questions))


def _label(question: LabelledQuestion, name: str, value: Any) -> Any:
    asked = question.model_dump(include={"type", "instructions", "criteria"}, exclude_none=True)
    seen: Observations = set()
    mapping = validated(QuestionMapping, asked | {"label": "answer"})
    reader = QuestionReader(mapping, partial(number, decimal=None, observations=seen), seen)
    try:
        labelled = reader.labelled({"answer": value})
    except InputError:
        typed = text_of(value)
        raise InputError(
            f"{typed!r} is not an answer to {name!r}. {suggest(typed, answers_to(question))}"
        ) from None
    if ("position", "answer") in seen:
        raise InputError(f"{text_of(value)!r} may count {name!r} from 0 or from 1. Write the level's name.")
    assert labelled
    return labelled["label"]


def sheet_inputs(recipe: Recipe) -> list[Input]:
    inputs = []
    with error_prefix("reviewed"):
        for sheet in recipe.reviewed:
            layout = validated(Layout, {"encoding": sheet.encoding})
            inputs += [
                Input(file, layout, Wanted([KEY], others=True)) for file in list_files(".", sheet.file)
            ]
    return inputs


def _filled_rows(sheet: Input, question_ids: set[str]) -> Iterator[tuple[int, Review]]:
    for row in sheet.rows():
        place = f"{sheet.name}, line {row.line}"
        if row.fault:
            raise InputError(f"{place}: {row.fault}")
        cells = {fold(as_it_was(name)): as_it_was(value) for name, value in row.values.items()}
        answers = {
            name: FilledCell(value, place)
            for name, value in cells.items()
            if (name in question_ids or name + SUGGESTED in cells) and not is_missing(value)
        }
        if not answers:
            continue
        key = _KEY.fullmatch(fold(text_of(cells.get(KEY))))
        if not key:
            raise InputError(
                f"{place}: its {KEY!r} is missing or changed, so its row is not known. Restore it."
            )
        state_hash = int.from_bytes(bytes.fromhex(key[2]), "big", signed=True)
        yield state_hash, Review(cast(Part, key[1]), place, answers)


def read_reviews(recipe: Recipe) -> dict[int, Review]:
    """Returns the reviews by their states' hashes."""
    question_ids = {fold(name) for source in recipe.sources for name in source.questions}
    reviews: dict[int, Review] = {}
    for sheet in sheet_inputs(recipe):
        try:
            rows = list(_filled_rows(sheet, question_ids))
        except InputError as error:
            raise InputError(
                str(error).replace("the source's `encoding`", "the sheet's `encoding`")
            ) from None
        if not rows:
            raise InputError(
                f"{sheet.name} has no answers. Write each in the column that is named as its question, and "
                "not in the one that suggests it."
            )
        for state_hash, review in rows:
            known = reviews.setdefault(state_hash, review)
            known.answers |= review.answers
            if known.part == "check":
                known.part = review.part
    return reviews


def refuse_faults(faults: Collection[str]) -> None:
    if faults:
        examples = "".join(f"\n  {fault}" for fault in sorted(faults)[: 4 * _EXAMPLES])
        raise InputError(f"Mend {len(faults):,} of the review sheets' answers:{examples}")


def check_all_found(reviews: dict[int, Review], found: set[int], tolerated: float) -> None:
    lost = [review.place for state_hash, review in reviews.items() if state_hash not in found]
    if not lost:
        return
    message = (
        f"{len(lost):,} of the {len(reviews):,} reviewed rows match no state and question in `sources` "
        f"({'; '.join(lost[:_EXAMPLES])}). List the file that was reviewed there, with the same `state`, "
        "`redact` and question ids."
    )
    if len(lost) > tolerated * len(reviews):
        raise InputError(f"{message} To go on without them, raise `tolerated_rejects`.")
    logger.warning("Warning: %s", message)
