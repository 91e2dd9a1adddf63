"""Options that come from the labels. They are gathered over all a source's files, so splits share a menu."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import MAX_OPTIONS
from branchwise.errors import InputError
from branchwise.rows.row import Row
from branchwise.rows.source import Source
from branchwise.rows.values import USE_TAGS, label_key
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.inputs import Input
from branchwise_pipelines.tables.mapping.mapper import MAX_KNOWN_ANSWERS, Mapper
from branchwise_pipelines.tables.mapping.observations import about_quoted_rows
from branchwise_pipelines.tables.mapping.tags import USUAL_SEPARATORS, find_separator

logger = logging.getLogger(__name__)


def open_questions(source: Source) -> list[str]:
    """Returns the ids of the Choices that take their options from the labels."""
    return [name for name, question in source.questions.items() if question.takes_options_from_labels]


class LabelCensus:
    """Each open question's labels, by source. Workers count their chunks, and the driver adds them up."""

    def __init__(self) -> None:
        self._counts: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        self._in_training: dict[tuple[int, str], set[str]] = defaultdict(set)
        self._first_faults: dict[int, tuple[int, str]] = {}

    def count(self, part: Input, rows: Iterable[Row], mapper: Mapper) -> None:
        names = open_questions(mapper.source)
        known: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for row in rows:
            if row.may_hide_rows:  # the likely cause, if too few rows are left
                fault = f"{part.name}: {about_quoted_rows(row.line)}"
                self._first_faults.setdefault(part.source, (row.line, fault))
            try:
                values = mapper.values(row)
                if values is None:
                    continue
                mapper.state(values)  # a footer or another bad row must not add an option
                key = mapper.find_answer_key(values)
                labels = known[key] if key and len(known) < MAX_KNOWN_ANSWERS else {}
                for name in names:
                    counts = self._counts[part.source, name]
                    num_options = len(counts)
                    if name not in labels:
                        labels[name] = mapper.questions[name].read_labels(values)
                        if part.split == "train":
                            self._in_training[part.source, name].update(map(label_key, labels[name]))
                    for label in labels[name]:
                        counts[label] += 1
                    if len(counts) > max(num_options, 4 * MAX_OPTIONS):
                        return
            except InputError as error:
                fault = f"{part.name}, line {row.line}: {mapper.reason(error, row)}"
                self._first_faults.setdefault(part.source, (row.line, fault))

    def add(self, other: "LabelCensus") -> None:
        for source, fault in other._first_faults.items():
            self._first_faults[source] = min(fault, self._first_faults.get(source, fault))
        for key, counts in other._counts.items():
            self._counts[key].update(counts)
            self._in_training[key] |= other._in_training[key]
            if len(self._counts[key]) > 4 * MAX_OPTIONS:
                raise _too_many(*key)

    def resolved(self, recipe: Recipe, inputs: Sequence[Input]) -> Recipe:
        """Returns a copy of the recipe whose open questions list their options."""
        recipe = recipe.model_copy(deep=True)
        for number, source in enumerate(recipe.sources):
            for name in open_questions(source):
                counts = self._counts[number, name]
                options = _options(counts)
                _check_for_joined_labels(counts, source.questions[name].answer_columns[0])
                if len(options) > MAX_OPTIONS:
                    raise _too_many(number, name)
                if len(options) < 2 and number in self._first_faults:
                    raise InputError(f"Too few rows can be used. {self._first_faults[number][1]}")
                if not options:
                    files = ", ".join([part.name for part in inputs if part.source == number][:3])
                    mend = " Check `label` and `where`." if source.where else ""
                    raise InputError(f"There are no rows in {files} with a label for {name!r}.{mend}")
                if len(options) == 1:
                    raise InputError(
                        f"Column {source.questions[name].answer_columns[0]!r} holds only {options[0]!r}. Add "
                        "rows with the other labels, or list the options in `criteria`."
                    )
                source.questions[name].criteria = dict.fromkeys(options)
                self._warn(number, name, options, Redactor(recipe.redact, never_fails=True))
        return recipe

    def _warn(self, source: int, question: str, options: Sequence[str], redactor: Redactor) -> None:
        counts: Counter[str] = Counter()
        in_training = self._in_training[source, question]
        for label, count in self._counts[source, question].items():
            counts[label_key(label)] += count
        doubtful = {
            "only one row has these options, which may be slips": [
                option for option in options if counts[label_key(option)] == 1
            ],
            "no training file has these options, which may stand for a withheld label": [
                option for option in options if in_training and label_key(option) not in in_training
            ],
        }
        if sum(redactor.text(option) != option for option in options) > 1:
            logger.warning(
                "Warning: `redact` hides the names of several options of %r, so callers could not ask for "
                "them by name. Give them other names with `label_map`.",
                question,
            )
        for why, names in doubtful.items():
            if names:
                shown = ", ".join(repr(redactor.text(name)[:60]) for name in names[:10])
                logger.warning(
                    "Warning: in %r, %s: %s. Merge them with `label_map`, or leave them out with `where`.",
                    question,
                    why,
                    f"{shown}, ..." if len(names) > 10 else shown,
                )


def _check_for_joined_labels(counts: Counter[str], column: str) -> None:
    """Refuses cells of several labels. An unusual sign only warns: it may be in a name, as `north east`."""
    if separator := find_separator(counts):
        message = (
            f"Column {column!r} holds several labels in a cell, parted by {separator!r}. {USE_TAGS} If each "
            "combination is meant as one option, list them in `criteria`."
        )
        if separator[0] in USUAL_SEPARATORS:
            raise InputError(message)
        logger.warning("Warning: %s", message)


def _options(counts: Counter[str]) -> list[str]:
    """Returns the sorted options. Labels that fold to the same text are one, in its commonest spelling."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (not label.isprintable(), -counts[label], label)):
        spellings.setdefault(label_key(label), label)
    return [spellings[key] for key in sorted(spellings)]


def _too_many(source: int, question: str) -> InputError:
    return InputError(
        f"sources.{source}.questions.{question} has more than {MAX_OPTIONS} different labels, the most that "
        "a choice can offer. Check that `label` names the right column, or merge labels with `label_map`. "
        + USE_TAGS
    )


def resolve_here(recipe: Recipe, inputs: Sequence[Input]) -> Recipe:
    """Returns the recipe with its options listed, counting the labels in this process, without Ray."""
    total = LabelCensus()
    for part in inputs:
        source = recipe.sources[part.source]
        if open_questions(source):
            census = LabelCensus()
            census.count(part, part.rows(), Mapper(recipe, source))
            total.add(census)
    return total.resolved(recipe, inputs)
