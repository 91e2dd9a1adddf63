"""Options that come from the labels. They are gathered over all a source's files, so splits share a menu."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from branchwise.contract.requests import MAX_OPTIONS
from branchwise.errors import InputError
from branchwise_pipelines.mapping.mapper import Mapper
from branchwise_pipelines.mapping.values import label_key
from branchwise_pipelines.reading.inputs import Input
from branchwise_pipelines.reading.row import Row
from branchwise_pipelines.recipe import Recipe
from branchwise_pipelines.source import Source


def open_questions(source: Source) -> list[str]:
    return [name for name, question in source.questions.items() if question.takes_options_from_labels]


class LabelCensus:
    """Each open question's labels, by source. Workers count their chunks, and the driver adds them up."""

    def __init__(self) -> None:
        self._counts: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        self._first_faults: dict[int, tuple[int, str]] = {}

    def count(self, part: Input, rows: Iterable[Row], mapper: Mapper) -> None:
        names = open_questions(mapper.source)
        for row in rows:
            try:
                if (values := mapper.values(row)) is None:
                    continue
                mapper.state(values)  # a footer or another bad row must not add an option
                for name in names:
                    counts = self._counts[part.source, name]
                    known = len(counts)
                    counts.update(mapper.questions[name].labels_in(values))
                    if len(counts) > max(known, 4 * MAX_OPTIONS):
                        return
            except InputError as error:
                fault = f"{part.name}, line {row.line}: {mapper.reason(error, row)}"
                self._first_faults.setdefault(part.source, (row.line, fault))

    def add(self, other: "LabelCensus") -> None:
        for source, fault in other._first_faults.items():
            self._first_faults[source] = min(fault, self._first_faults.get(source, fault))
        for key, counts in other._counts.items():
            self._counts[key].update(counts)
            if len(self._counts[key]) > 4 * MAX_OPTIONS:
                raise _too_many(*key)

    def resolved(self, recipe: Recipe, inputs: Sequence[Input]) -> Recipe:
        """A copy whose open questions list their options."""
        recipe = recipe.model_copy(deep=True)
        for number, source in enumerate(recipe.sources):
            for name in open_questions(source):
                options = _options(self._counts[number, name])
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
        return recipe


def _options(counts: Counter[str]) -> list[str]:
    """Labels that fold to the same text are one option, under its commonest spelling."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(label_key(label), label)
    return [spellings[key] for key in sorted(spellings)]


def _too_many(source: int, question: str) -> InputError:
    return InputError(
        f"sources.{source}.questions.{question} has more than {MAX_OPTIONS} different labels, the most that "
        "a choice can offer. Check that `label` names the right column, or merge labels with `label_map`."
    )


def resolve_here(recipe: Recipe, inputs: Sequence[Input]) -> Recipe:
    """In this process, without Ray."""
    total = LabelCensus()
    for part in inputs:
        if open_questions(source := recipe.sources[part.source]):
            census = LabelCensus()
            census.count(part, part.rows(), Mapper(recipe, source))
            total.add(census)
    return total.resolved(recipe, inputs)
