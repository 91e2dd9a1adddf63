"""Which of a table's other columns join a text in the state: those that help and are not answers."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from branchwise.contract.requests import MAX_LEVELS
from branchwise.model.columns import find_columns, split_state
from branchwise.rows.columns import split_words
from branchwise.rows.values import TRUTH
from branchwise_pipelines.tables.starter import names
from branchwise_pipelines.tables.starter.column import Column

MIN_ROWS = 30
MAX_ROWS = 1500
MAX_CHANCE = 0.05
MIN_DEVIATIONS = 3
# Of the agreement beyond chance between rows with like texts, for a column that is not named like an answer.
MIN_KAPPA = 0.3


def _read_answers(label: Column) -> dict[int, str]:
    """Returns some rows' answers, with an amount as its third of the range."""
    cells = list(label.cells.items())
    answers = dict(cells[:: math.ceil(len(cells) / MAX_ROWS) or 1])
    if label.is_numeric and len(label.labels) > MAX_LEVELS:
        ranked = sorted(answers, key=lambda row: float(answers[row]))
        return {row: str(3 * rank // len(ranked)) for rank, row in enumerate(ranked)}
    return answers


def _log_likelihood(*counts: int) -> float:
    return sum(count * math.log(count / sum(counts)) for count in counts if count)


def _are_predictive(columns: Sequence[Column], answers: dict[int, str]) -> bool:
    """Whether any of the model's features goes with any answer beyond chance, by Bonferroni's G-test."""
    states = [{column.name: column.cells.get(row) for column in columns} for row in answers]
    kinds = find_columns(states)
    together: Counter[tuple[str, str]] = Counter()
    features: Counter[str] = Counter()
    for state, answer in zip(states, answers.values(), strict=True):
        values = split_state(state, kinds)[1]
        # A drift over time is no reason to read a date: every later row has the same position.
        present = [name for name, value in values.items() if value > 0 and not name.endswith(":time")]
        features.update(present)
        together.update((name, answer) for name in present)
    totals = Counter(answers.values())
    for (name, answer), both in together.items():
        others = totals[answer] - both
        gain = (
            _log_likelihood(both, features[name] - both)
            + _log_likelihood(others, len(answers) - features[name] - others)
            - _log_likelihood(totals[answer], len(answers) - totals[answer])
        )
        if gain > math.log(len(together) / MAX_CHANCE):
            return True
    return False


def _follows_neighbours(values: np.ndarray, strata: np.ndarray, likeness: np.ndarray, kappa: float) -> bool:
    """Whether rows have the value of the likest row in their stratum more often than chance would have it."""
    are_peers = (strata[:, None] == strata) & ~np.eye(len(values), dtype=bool)
    theirs = values[np.where(are_peers, likeness, -1).argmax(1)]
    chances = (are_peers & (theirs[:, None] == values)).sum(1) / are_peers.sum(1).clip(1)
    excess = ((theirs == values) - chances)[are_peers.any(1)].sum()
    # Twice the variance, since two rows are often each other's neighbours.
    deviation = math.sqrt(2 * (chances * (1 - chances)).sum())
    return bool(excess > max(MIN_DEVIATIONS * deviation, kappa * (1 - chances).sum()))


def _find_other_answers(
    columns: Sequence[Column], texts: Sequence[Column], label: Column, answers: dict[int, str]
) -> list[Column]:
    """Returns the columns that someone read from the text, as they did the label.

    The text predicts such a column both over all rows and among those of one answer. A fact that bears on the
    label, or follows from it, is predicted in only one of those ways.
    """
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    def get_menu(column: Column) -> set[str | bool]:
        return {TRUTH.get(key, key) for key in column.labels}

    written = [" ".join(text.cells.get(row, "") for text in texts) for row in answers]
    runs = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 4), binary=True).transform(written)
    vectors = TfidfTransformer().fit_transform(runs)
    # Noise chooses among rows with the same text.
    likeness = (vectors @ vectors.T).toarray() + 1e-6 * np.random.default_rng(0).random((len(written),) * 2)
    by_answer = np.unique(list(answers.values()), return_inverse=True)[1]
    siblings = [column for column in columns if get_menu(column) == get_menu(label)]
    found = []
    for column in columns:
        values = np.unique([column.cells.get(row, "") for row in answers], return_inverse=True)[1]
        is_likely = column in siblings or column.question or column.ends_in(names.READINGS)
        kappa = 0 if is_likely else MIN_KAPPA
        if all(_follows_neighbours(values, strata, likeness, kappa) for strata in (0 * by_answer, by_answer)):
            found.append(column)
    return found + siblings if set(found) & set(siblings) else found


def choose_context(
    columns: Sequence[Column], texts: Sequence[Column], labels: Sequence[Column]
) -> tuple[list[Column], list[Column]]:
    """Returns the columns to read beside the texts, and those that look like further answers.

    Callers must send what the model reads, so there are none unless they tell something about a label.
    """
    answers = {label: rows for label in labels if len(rows := _read_answers(label)) >= MIN_ROWS}
    kinds = find_columns([{column.name: cell} for column in columns for cell in column.cells.values()])
    # Around a nested text is a tool's own bookkeeping.
    parents = tuple("".join(text.name.rpartition(".")[:2]) for text in texts)
    columns = [column for column in columns if column.name in kinds and column.name.startswith(parents)]
    topics = {word for label in labels for word in split_words(label.title)[-1:]}
    others = [
        column
        for column in columns
        if column.ends_in(names.TAGS) or any(word.rstrip("0123456789") in topics for word in column.words)
    ]
    few_valued = [column for column in columns if column.repeats and kinds[column.name].kind != "date"]
    for label, rows in answers.items() if few_valued else ():
        others += _find_other_answers(few_valued, texts, label, rows)
    facts = [column for column in columns if column not in others]
    are_useful = facts and any(_are_predictive(facts, rows) for rows in answers.values())
    return facts if are_useful else [], [column for column in columns if column in others]
