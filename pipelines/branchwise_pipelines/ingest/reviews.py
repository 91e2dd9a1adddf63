"""Reading filled-in review sheets, and giving their answers to the records that they were made from.

A row is known by its key alone, so it does not matter what a spreadsheet has done to its text.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, cast

from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.requests import Question
from branchwise.contract.schema import validated
from branchwise.contract.trained import get_menu, loosely
from branchwise.errors import InputError, error_prefix, suggest
from branchwise.rows.columns import fold, get_text
from branchwise.rows.question import QuestionMapping
from branchwise.rows.row import Wanted
from branchwise.rows.source import Layout
from branchwise.rows.values import Observations, is_missing, number
from branchwise_pipelines.recipe.renames import Renames
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.files import list_files
from branchwise_pipelines.tables.formulas import as_it_was
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.mapping.questions import QuestionReader

Part = Literal["teach", "random", "check"]
"""Why a row is in a sheet: it would teach much, it was drawn at random, or its label looks wrong."""

KEY = "review key"
SUGGESTED = " suggested"
_SUGGESTED = loosely(SUGGESTED)
# The other columns that `review` writes.
_ENDINGS = (_SUGGESTED, "probability", "now", "asks")
_ABOUT_THE_ROW = ("text", "state", "source")
_KEY = re.compile(r"(teach|random|check)-([0-9a-f]{16})")
_EXAMPLES = 5

logger = logging.getLogger(__name__)


def review_key(part: Part, state_hash: int) -> str:
    return f"{part}-{state_hash.to_bytes(8, 'big', signed=True).hex()}"


def spell_answers(question: Question) -> list[str]:
    """Returns each outcome as a sheet writes it."""
    return ["no", "yes"] if question.type == "noul" else get_menu(question)


class FilledCell(NamedTuple):
    column: str
    value: Any
    place: str


@dataclass
class Review:
    """What the sheets say of one state."""

    part: Part
    place: str
    answers: list[FilledCell] = field(default_factory=list)
    """In the order of the sheets, so that the last one for a question holds."""
    shown: str = ""
    """The state as the sheet has it, which a spreadsheet may have changed."""

    def match(self, record: Record) -> list[tuple[str, FilledCell]]:
        """Returns the cells that answer the record's questions, as pairs of a question's id and a cell."""
        return [(name, cell) for cell in self.answers for name in _match_title(cell.column, record.questions)]

    def apply(self, record: Record, renames: Renames) -> None:
        """Replaces the record's answers."""
        matches = self.match(record)
        for name, filled in dict(matches).items():
            question = record.questions[name]
            in_the_row = [cell for other, cell in matches if other == name and cell.place == filled.place]
            with error_prefix(filled.place):
                renamed = renames.get(name, {})
                label, *others = {_parse_label(question, name, cell.value, renamed) for cell in in_the_row}
                if others:
                    titles = " and ".join(repr(cell.column) for cell in in_the_row)
                    raise InputError(f"the columns {titles} answer {name!r} differently. Keep one.")
            answer = {"label": label, "target": None, "feedback": None, "taught_by": None}
            record.questions[name] = question.model_copy(update=answer)


def _match_title(title: str, names: Collection[str]) -> list[str]:
    """Returns the names that a column's title stands for. `Wants Call` does for `wants_call`."""
    exact = [name for name in names if fold(name) == fold(title)]
    return exact or [name for name in names if loosely(name) == loosely(title)]


def _parse_label(question: LabelledQuestion, name: str, value: Any, renamed: Mapping[str, str]) -> Any:
    asked = question.model_dump(include={"type", "instructions", "criteria"}, exclude_none=True)
    seen: Observations = set()
    retired = {old: new for old, new in renamed.items() if old not in question.outcomes}
    mapping = validated(QuestionMapping, asked | {"label": "answer", "label_map": retired})
    reader = QuestionReader(mapping, partial(number, decimal=None, observations=seen), seen)
    try:
        labelled = reader.labelled({"answer": value})
    except InputError:
        typed = get_text(value)
        raise InputError(
            f"{typed!r} is not an answer to {name!r}. {suggest(typed, spell_answers(question))}"
        ) from None
    if ("position", "answer") in seen:
        raise InputError(f"{get_text(value)!r} may count {name!r} from 0 or from 1. Write the level's name.")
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


def _find_answer_columns(
    sheet: str, filled: Mapping[str, Sequence[Any]], questions: Mapping[str, QuestionMapping]
) -> list[str]:
    """Tells the columns of answers from the sheet's other ones, and from those that a person added."""
    titles = set(map(loosely, filled))
    asked = {title.removesuffix(_SUGGESTED) for title in titles if title.endswith(_SUGGESTED)}
    written = {*map(loosely, (KEY, *_ABOUT_THE_ROW)), *(name + end for name in asked for end in _ENDINGS)}
    ids = set(map(fold, questions))
    answering = []
    added = []
    for title, values in filled.items():
        is_named = loosely(title) not in written and _match_title(title, questions)
        if is_named or fold(title) in ids or loosely(title) in asked:
            answering.append(title)
        elif values and loosely(title) not in written:
            added.append(title)

    gone = [
        name for name in asked - titles if name + "probability" in titles or _match_title(name, questions)
    ]
    if added and gone:
        suggesting = next(title for title in filled if loosely(title) == min(gone) + _SUGGESTED)
        raise InputError(
            f"{sheet} has the column {suggesting!r}, but none for that question's answers. If {added[0]!r} "
            f"or another holds them, give it the question's id as its title. If not, delete {suggesting!r}."
        )
    # With its suggestions deleted, only its cells show that a column is a renamed question's.
    lacking = [question for name, question in questions.items() if loosely(name) not in titles]
    menus = [
        {fold(get_text(answer)) for answer in question.criteria or ()}
        for question in lacking
        if question.type != "noul"
    ]
    if not asked and any(question.type == "noul" for question in lacking):
        menus.append({"yes", "no"})

    def is_mostly_from(menu: set[str], title: str) -> bool:
        return 2 * sum(fold(get_text(value)) in menu for value in filled[title]) > len(filled[title])

    return answering + [title for title in added if any(is_mostly_from(menu, title) for menu in menus)]


def _read_filled_rows(sheet: Input, questions: Mapping[str, QuestionMapping]) -> Iterator[tuple[int, Review]]:
    rows = []
    filled: dict[str, list[Any]] = {}
    for row in sheet.rows():
        place = f"{sheet.name}, line {row.line}"
        if row.fault:
            raise InputError(f"{place}: {row.fault}")
        cells = {as_it_was(title): as_it_was(value) for title, value in row.values.items()}
        rows.append((place, cells))
        for title, value in cells.items():
            filled.setdefault(title, []).extend([] if is_missing(value) else [value])
    columns = _find_answer_columns(sheet.name, filled, questions)
    for place, cells in rows:
        given = {title: value for title, value in cells.items() if not is_missing(value)}
        folded = {fold(title): value for title, value in given.items()}
        key = _KEY.fullmatch(fold(get_text(folded.get(KEY))))
        if key and key[1] == "random":  # for which `review` suggests nothing
            for title in columns:
                if title not in given and fold(title + SUGGESTED) in folded:
                    raise InputError(f"{place}: move its answer from {title + SUGGESTED!r} to {title!r}.")
        answers = [FilledCell(title, given[title], place) for title in columns if title in given]
        if not answers:
            continue
        if not key:
            raise InputError(
                f"{place}: its {KEY!r} is missing or changed, so its row is not known. Restore it."
            )
        state_hash = int.from_bytes(bytes.fromhex(key[2]), "big", signed=True)
        shown = next((get_text(folded[title]) for title in ("state", "text") if title in folded), "")
        yield state_hash, Review(cast(Part, key[1]), place, answers, shown)


def read_reviews(recipe: Recipe) -> dict[int, Review]:
    """Returns the reviews by their states' hashes."""
    questions = {name: question for source in recipe.sources for name, question in source.questions.items()}
    reviews: dict[int, Review] = {}
    for sheet in sheet_inputs(recipe):
        try:
            rows = list(_read_filled_rows(sheet, questions))
        except InputError as error:
            message = str(error).replace("the source's `encoding`", "the sheet's `encoding`")
            raise InputError(message) from None
        if not rows:
            raise InputError(
                f"{sheet.name} has no answers. Write each in the column that is named as its question, and "
                "not in the one that suggests it."
            )
        for state_hash, review in rows:
            known = reviews.setdefault(state_hash, Review(review.part, review.place, shown=review.shown))
            known.answers += review.answers
            if known.part == "check":
                known.part = review.part
    return reviews


def check_columns(reviews: dict[int, Review], question_ids: Collection[str]) -> None:
    """Refuses a column of answers that no question would get."""
    cells = {cell.column: cell for review in reviews.values() for cell in review.answers}
    for title, cell in cells.items():
        if not _match_title(title, question_ids):
            raise InputError(
                f"{cell.place}: the column {title!r} holds answers, but matches no question. Give it its "
                f"question's id as its title, or delete it. {suggest(title, sorted(question_ids))}"
            )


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
