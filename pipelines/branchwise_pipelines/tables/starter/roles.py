"""Which columns are the state, and which are labels."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from branchwise.contract.requests import MAX_LEVELS, MAX_OPTIONS
from branchwise.errors import InputError
from branchwise.rows.columns import EACH, is_id, is_template, split_words
from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.column import Column
from branchwise_pipelines.tables.starter.context import choose_context
from branchwise_pipelines.tables.starter.counts import find_counts
from branchwise_pipelines.tables.starter.features import is_feature, is_writing
from branchwise_pipelines.tables.starter.leaks import gives_away
from branchwise_pipelines.tables.starter.nesting import is_a_persons_answer
from branchwise_pipelines.tables.starter.sample import TableSample

MAX_QUESTIONS = 8
# Characters. A shorter column is more often a name or a tag than a text.
MIN_LENGTH = 25
_HINTS = names.ORDERED | names.UNORDERED | names.TAGS
_VERDICTS = {"accept", "reject", "ignore"}


class Roles(NamedTuple):
    """The columns that a starter recipe uses, by the part that each plays."""

    texts: list[Column]
    labels: list[Column]
    verdict: Column | None
    """The column that says whether a person accepted the row's label, rejected it or skipped the row."""
    leaks: Sequence[tuple[Column, Column]] = ()
    """The columns that were kept out of the state, each with the label that it gives away."""
    features: Sequence[Column] = ()
    """The amounts, categories and dates in the state."""
    other_answers: Sequence[Column] = ()
    """The columns that were kept out of the state for looking like answers that nobody asked for."""

    @property
    def state(self) -> list[Column]:
        return [*self.texts, *self.features]

    @property
    def says_yes_or_no(self) -> bool:
        """Whether a person only accepted or rejected a label that was put to them."""
        has_rejections = bool(self.verdict and "reject" in self.verdict.labels)
        return has_rejections and [column.name for column in self.labels] == ["label"]


def assign_roles(
    sample: TableSample, chosen_texts: Sequence[str], chosen_labels: Sequence[str], needs_labels: bool
) -> Roles:
    texts = list(dict.fromkeys(map(sample.named, chosen_texts)))
    labels = list(dict.fromkeys(map(sample.named, chosen_labels)))
    for column in texts:
        if column in labels:
            raise InputError(f"column {column.name!r} cannot be both the text and a label.")
        if is_template(column.name):
            raise InputError(
                f"a recipe would take {column.name!r} for a template. Rename it, with no braces."
            )
    verdict = _verdict(sample)
    if verdict in labels or not needs_labels:
        verdict = None
    others = [column for column in sample.columns if column is not verdict]
    if needs_labels and not labels:
        likely_texts = texts or _texts(others, [])
        if not (likely_texts or any(column.ends_in(names.LABEL) for column in others)):
            raise _no_text(others, "Name it with --text, or the column to predict with --label.")
        labels = _labels(others, likely_texts, sample.rows, bool(verdict))
    if texts:
        return Roles(texts, labels, verdict)
    roles = _state(others, labels, verdict)
    if not roles.state:
        raise _no_text(sample.columns, "Name it with --text.")
    return roles


def _no_text(columns: Sequence[Column], advice: str) -> InputError:
    shown = [column.name for column in columns if not column.is_in_a_list]
    return InputError(f"none of {shown[:30]} looks like text. {advice}")


def _state(columns: Sequence[Column], labels: list[Column], verdict: Column | None) -> Roles:
    """Chooses the texts and a table's amounts, categories and dates, and keeps out those that leak."""
    leaks: dict[Column, Column] = {}

    def without_leaks(candidates: list[Column]) -> list[Column]:
        for column, label in product(candidates, labels):
            if column not in leaks and gives_away(column, label):
                leaks[column] = label
        return [column for column in candidates if column not in leaks]

    first = texts = _texts(columns, labels)
    while texts != without_leaks(texts):
        texts = _texts([column for column in columns if column not in leaks], labels)
    # The most varied writing is the text, however well it predicts the label.
    writing = max(filter(is_writing, first), key=_variety, default=None)
    varieties = [_variety(text) for text in texts if is_writing(text)]
    if writing in leaks and not any(variety > _variety(writing) for variety in varieties):
        del leaks[writing]
        texts = [column for column in first if column not in leaks]
    features = (
        without_leaks(
            [
                column
                for column in columns
                if _may_be_read(column, labels)
                and is_feature(column)
                and not (column in texts and is_writing(column))
            ]
        )
        if labels
        else []
    )
    beside = [column for column in features if column not in texts]
    if not any(map(is_writing, texts)) and len(beside) > bool(texts):
        return Roles([], labels, verdict, list(leaks.items()), features)
    if not texts:
        return Roles(first, labels, verdict)
    if verdict or any(text.lists == text.filled for text in texts):  # a tool's export, or a list of turns
        beside = []
    return Roles(texts, labels, verdict, list(leaks.items()), *choose_context(beside, texts, labels))


def _variety(column: Column) -> tuple[float, bool, float]:
    distinct = len(set(column.cells.values())) / max(1, len(column.cells))
    return round(distinct, 1), column.is_prose, column.characters / column.filled


def _verdict(sample: TableSample) -> Column | None:
    answer = sample.by_name.get("answer")
    has_subject = not {"label", "accept"}.isdisjoint(sample.by_name)
    return answer if answer and has_subject and answer.labels and set(answer.labels) <= _VERDICTS else None


def _may_be_read(column: Column, labels: Sequence[Column]) -> bool:
    holds_a_label = any(label is column or label.lies_inside(column) for label in labels)
    is_an_answer = names.is_suggestion(column.name) or names.ANSWERS.intersection(column.name.split("."))
    return not (holds_a_label or is_an_answer or is_id(column.name) or is_template(column.name))


def _texts(columns: Sequence[Column], labels: Sequence[Column]) -> list[Column]:
    readable = [column for column in reversed(columns) if _may_be_read(column, labels)]
    distinct = {column.digest: column for column in readable if not names.are_bookkeeping(set(column.labels))}
    free = list(reversed(distinct.values()))
    texts = _likeliest_texts([column for column in free if not column.is_in_a_list])
    lists = {label.name.partition(".")[0] for label in labels if label.is_in_a_list}
    beside_a_label = [each for each in free if each.is_in_a_list and each.name.partition(".")[0] in lists]
    if not texts or (beside_a_label and not any(column.suggests(names.TEXT) for column in texts)):
        # Of a chat, the one question that every row has, or else the turns.
        max_filled = max((column.filled for column in beside_a_label), default=0)
        whole = [
            column for column in beside_a_label if column.filled == max_filled and len(column.labels) > 1
        ]
        plain = [column for column in whole if not column.lists]
        texts = _likeliest_texts(plain) or _likeliest_texts(whole) or texts
    return texts


def _likeliest_texts(columns: Sequence[Column]) -> list[Column]:
    def is_suspect(column: Column) -> bool:
        """Whether it may be no text: one that repeats may be a label, and dated ones later comments."""
        is_named_so = column.suggests(names.TEXT)
        return (
            (not column.is_turns and (column.repeats or column.is_dated))
            or (len(column.labels) == 1 and column.filled > 1)
            or column.suggests(names.AFTERWARDS | names.LABEL | names.TAGS)
            or (not is_named_so and (column.suggests(names.CONTEXT) or bool(column.tags)))
        )

    worded = [
        column
        for column in columns
        if column.is_turns or (column.worded > column.filled / 2 and not column.lists)
    ]
    unsuspected = [column for column in worded if not is_suspect(column)]
    lengths = {column: column.characters / column.filled for column in unsuspected}
    long_enough = min(MIN_LENGTH, max(lengths.values(), default=0))
    texts = [column for column in lengths if column.suggests(names.TEXT) or lengths[column] >= long_enough]
    if texts:
        return texts
    others = worded or [column for column in columns if column.suggests(names.TEXT)]
    return sorted(others, key=lambda column: -column.characters)[:1]


def _is_a_measure(column: Column) -> bool:
    return len(column.labels) > MAX_LEVELS and all(re.fullmatch(r"-?[\d.,]+", key) for key in column.labels)


def _is_bookkeeping(column: Column) -> bool:
    is_about_answers = names.ANSWERS.intersection(split_words(column.name))
    return (
        (names.names_people_ids_or_dates(column.name) and not column.question)
        or (names.are_bookkeeping(set(column.labels)) and not column.suggests(names.LABEL))
        or bool(is_about_answers and column.name not in names.ANSWERS)
    )


def _possible_labels(columns: Sequence[Column], texts: Sequence[Column]) -> list[Column]:
    people = {key for column in columns if column.ends_in(names.PEOPLE) for key in column.labels}

    # Jira spreads one field's labels over as many columns of one name as it needs.
    stems = {column: re.sub(r"(?<=s) \d+$", "", column.name) for column in columns}
    stem_counts = Counter(stems.values())
    spread = {column for column, stem in stems.items() if stem_counts[stem] > 1}

    counts = find_counts(columns)

    def is_possible(column: Column) -> bool:
        is_one_of_few = 1 < len(column.labels) <= MAX_OPTIONS and not column.has_several_in_a_cell
        if not (column.tags or is_one_of_few) or column in texts or names.is_suggestion(column.name):
            return False
        if column.has_objects or any(other.lies_inside(column) and other.is_in_a_list for other in columns):
            return False
        are_people = column.worded == column.filled and set(column.labels) <= people
        return is_a_persons_answer(column.name) or not (
            are_people or column in counts or _is_bookkeeping(column)
        )

    return [column for column in columns if column not in spread and is_possible(column)]


def _may_yet_be_a_label(column: Column, columns: Sequence[Column]) -> bool:
    """Whether it will do with nothing better: `author_stance`, or a `language` alone beside the text."""
    if _is_a_measure(column) or column.ends_in(names.ORIGINS):
        return False
    return len(columns) == 2 or not column.ends_in(names.CONTEXT)


def _listed_tags(columns: Sequence[Column]) -> list[Column]:
    """Returns, of each list of objects that is named for tags, the field that names them."""
    fields: dict[str, list[Column]] = {}
    for column in columns:
        items, is_a_list, _ = column.name.partition(f".{EACH}.")
        if is_a_list and (names.TAGS | {"categories", "topics"}).intersection(split_words(items)):
            fields.setdefault(items, []).append(column)
    naming = {"name", "title", "label", "tag", "text", "value"}
    return [max(group, key=lambda column: column.ends_in(naming)) for group in fields.values()]


def _labels(columns: Sequence[Column], texts: Sequence[Column], rows: int, has_verdict: bool) -> list[Column]:
    """Returns people's answers if there are any, or else columns called labels, or else those that repeat."""
    possible = _possible_labels(columns, texts)
    recurring = [column for column in possible if column.tags or len(column.labels) < column.filled]
    answers = [column for column in possible if is_a_persons_answer(column.name)]
    answers = [column for column in answers if column in recurring or not column.worded]
    listed_tags = _listed_tags(recurring)
    outer = [column for column in recurring if not column.is_in_a_list or column in listed_tags]
    called = [column for column in outer if column.ends_in(names.LABEL)]
    if has_verdict and not called:
        called = [column for column in columns if column.name == "label" and column.filled]
    repeating = [
        column
        for column in recurring
        if column.suggests(_HINTS)
        or (
            (column.tags or column.repeats)
            and not (_is_a_measure(column) or (column.suggests(names.CONTEXT) and not column.question))
        )
    ]
    about_progress = names.PROGRESS | {"project"}
    usual = [column for column in repeating if column in outer and not column.suggests(about_progress)]
    if any(column.suggests(names.TAGS) and column.filled > rows / 2 for column in usual):
        usual = [column for column in usual if column.suggests(_HINTS)]
    if any(column.wording and column.question for column in usual):  # a survey, beside its tool's own columns
        usual = [column for column in usual if column.question or not column.wording]
    nested = [column for column in repeating if column not in outer]
    labels = answers or called or usual or nested or repeating
    if not labels:
        labels = [column for column in outer if column.repeats and _may_yet_be_a_label(column, columns)]
    if not labels:
        varied = [column for column in columns if column.repeats and len(column.labels) > 1]
        passed_over = [column.name for column in varied if column not in texts]
        note = f" (passed over: {', '.join(map(repr, passed_over[:8]))})" if passed_over else ""
        raise InputError(
            f"it has no labels: beside the text, no column looks like a person's answer{note}. Add a column "
            "of labels, or name one with --label. To have a teacher label the rows, give --options."
        )
    likeliest = sorted(labels, key=lambda column: not column.suggests(_HINTS))[:MAX_QUESTIONS]
    return [column for column in labels if column in likeliest]
