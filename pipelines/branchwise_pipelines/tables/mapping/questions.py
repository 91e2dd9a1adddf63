"""A row's question, and its label, soft target or feedback."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from branchwise.contract.json import as_text
from branchwise.errors import InputError, suggest
from branchwise.rows.columns import Values, cell, get_text, is_blank, structured
from branchwise.rows.menus import MenuReader, RowMenu
from branchwise.rows.question import FeedbackColumns, QuestionMapping
from branchwise.rows.values import (
    TRUTH,
    USE_TAGS,
    Observations,
    ReadNumber,
    is_missing,
    label_key,
    label_text,
)
from branchwise_pipelines.tables.mapping.tags import Positives, listed


class QuestionReader(MenuReader):
    """Reads one of a source's questions, and its answer, from each row."""

    def __init__(
        self,
        mapping: QuestionMapping,
        number: ReadNumber,
        observations: Observations,
        may_be_unanswered: bool = False,
    ) -> None:
        super().__init__(mapping)
        self._is_optional = mapping.optional or may_be_unanswered
        self._number = number
        self._observations = observations
        self._renamed = {label_key(old): new for old, new in (mapping.label_map or {}).items()}
        named = (mapping.tags or mapping.positive) if mapping.type == "noul" else mapping.criteria
        self._named = {label_key(as_text(name)) for name in named or ()}
        self._positives = Positives(mapping, observations) if mapping.positive else None
        columns = mapping.criteria_from if isinstance(mapping.criteria_from, list) else []
        self._option_columns = list(map(label_key, columns))

    def labelled(self, values: Values) -> dict[str, Any] | None:
        """Returns the question with its answer, or None where an optional question has no answer."""
        mapping = self._mapping
        menu = self._fixed or self._own_menu(values)
        answer: dict[str, Any] = {}
        value = cell(values, mapping.label) if mapping.label else None
        if mapping.label and self._is_answer(value):
            answer["label"] = menu.labels[self._position(value, mapping.label, menu)]
        target: dict[str, float] = {}
        for position, count in self._votes(values, menu):
            if count < 0:
                raise InputError(f"a count of votes is negative ({count:g}).")
            outcome = get_text(menu.labels[position]) if mapping.type != "choice" else menu.labels[position]
            target[outcome] = target.get(outcome, 0.0) + count
        if any(target.values()):
            answer["target"] = {outcome: count for outcome, count in target.items() if count}
        if not answer and mapping.feedback and (feedback := self._feedback(values, mapping.feedback, menu)):
            answer["feedback"] = feedback
        if not (answer or self._is_optional):
            raise self._unanswered()
        return menu.asked | answer if answer else None

    def read_labels(self, values: Values) -> list[str]:
        """Returns the row's labels, for a Choice that takes its options from them."""
        mapping = self._mapping
        columns = [*filter(None, [mapping.label]), *(mapping.raters or ())]
        if mapping.feedback:
            columns.append(mapping.feedback.action)
        cells = {column: cell(values, column) for column in columns}
        labels = [self._one_label(value, column) for column, value in cells.items() if self._is_answer(value)]
        if isinstance(mapping.votes, str):
            votes = structured(cell(values, mapping.votes), mapping.votes)
            if votes and not isinstance(votes, dict):
                raise InputError("votes that are not named by their labels need the question's `criteria`.")
            labels += votes or ()
        labels = list(filter(None, map(self._rename, labels)))
        if not (labels or self._is_optional):
            raise self._unanswered()
        return labels

    def _feedback(self, values: Values, columns: FeedbackColumns, menu: RowMenu) -> dict[str, Any] | None:
        action = cell(values, columns.action)
        outcome = cell(values, columns.outcome)
        if not self._is_answer(action) or (is_missing(outcome) and self._mapping.optional):
            return None
        if is_blank(outcome):
            raise InputError(
                f"column {columns.outcome!r} is empty. Leave out the rows whose outcome is not known yet "
                "with `where`, or set the question's `optional: true`."
            )
        feedback = {
            "action": menu.labels[self._position(action, columns.action, menu)],
            "outcome": self._amount(outcome, columns.outcome),
        }
        if columns.propensity:
            feedback["propensity"] = self._number(cell(values, columns.propensity), columns.propensity)
        return feedback

    def _amount(self, value: Any, column: str) -> float:
        """Returns a cell's number, with yes as 1 and no as 0."""
        key = label_key(get_text(value))
        return float(TRUTH[key]) if key in TRUTH else self._number(value, column)

    def _unanswered(self) -> InputError:
        lacks = "has no votes" if self._mapping.votes else "is empty, or holds a mark such as #N/A"
        return InputError(
            f"column {self._mapping.answer_columns[0]!r} {lacks}. Fill in the label, or set the question's "
            "`optional: true`."
        )

    def _votes(self, values: Values, menu: RowMenu) -> Iterator[tuple[int, float]]:
        """Yields the position of each answer that was voted on, with its count."""
        votes = self._mapping.votes

        def count(value: Any, column: str) -> float:
            return self._amount(value, column) if get_text(value) else 0.0

        for column in self._mapping.raters or ():
            value = cell(values, column)
            if self._is_answer(value):
                yield self._position(value, column, menu), 1.0
        if isinstance(votes, dict):
            for label, column in votes.items():
                yield self._position(label, column, menu), count(cell(values, column), column)
        elif isinstance(votes, list):
            for position, column in enumerate(votes):
                amount = count(cell(values, column), column)
                if amount and position >= len(menu.names):
                    raise InputError(f"column {column!r} has votes for an option that this row lacks.")
                if amount:
                    yield position, amount
        elif votes:
            held = structured(cell(values, votes), votes)
            if is_blank(held):
                return
            if isinstance(held, dict):
                for label, amount in held.items():
                    yield self._position(label, votes, menu), count(amount, votes)
            elif isinstance(held, list) and len(held) == len(menu.names):
                yield from enumerate(count(amount, votes) for amount in held)
            elif self._mapping.type == "noul" and not isinstance(held, list) and count(held, votes) <= 1:
                share_of_yes = count(held, votes)
                yield 0, 1 - share_of_yes
                yield 1, share_of_yes
            else:
                raise InputError(
                    f"column {votes!r} must hold {len(menu.names)} counts, counts by label or, for a noul, "
                    "the share of yes from 0 to 1."
                )

    def _position(self, value: Any, column: str, menu: RowMenu) -> int:
        mapping = self._mapping
        if self._positives:
            return int(self._positives.has_one(value, column))
        given = self._one_label(value, column, menu)
        text = self._rename(given)
        if mapping.bins:
            return bisect_right(mapping.bins, self._number(value if text == given else text, column))
        if mapping.type == "noul":
            position: int | None = TRUTH.get(label_key(text))
            mend = "A noul's label is yes or no, true or false, 1 or 0. For others, set `positive` or `bins`."
        else:
            position, mend = self._option_or_level(text, column, menu)
        if position is None:
            raise InputError(
                f"column {column!r} holds {text!r}, which is not an answer to its question. {mend}"
            )
        if position == 0:
            self._observations.add(("lowest level", column))
        return int(position)

    def _rename(self, label: str) -> str:
        return self._renamed.get(label_key(label), label)

    def _is_answer(self, value: Any) -> bool:
        """Whether a cell holds an answer. A mark such as #N/A is none, unless the recipe names it."""
        if not is_missing(value):
            return True
        if not isinstance(value, str | None):
            return bool(self._mapping.positive) and value == []
        key = label_key(value or "")
        return key in self._renamed or (bool(key) and key in self._named)

    def _one_label(self, value: Any, column: str, menu: RowMenu | None = None) -> str:
        """Returns a cell's label. A list of one is that label, as tools that allow several write it."""
        is_an_option = menu and isinstance(value, str) and menu.find_position(value) is not None
        items = None if is_an_option or label_key(get_text(value)) in self._renamed else listed(value)
        if items and len(items) > 1:
            raise InputError(f"column {column!r} holds several labels, {get_text(value)}. {USE_TAGS}")
        if items is not None:
            value = items[0] if items else None
        return label_text(value, column)

    def _option_or_level(self, text: str, column: str, menu: RowMenu) -> tuple[int | None, str]:
        """Returns the position of the answer that a label names, or else None and how to mend it."""
        mapping = self._mapping
        key = label_key(text)
        first = self._mapping.positions_from
        if first is None:
            columns = self._option_columns[: len(menu.names)]
            by_column = columns.index(key) if key in columns else None
            readings = {menu.find_position(text), by_column} - {None}
            if len(readings) > 1:
                mend = "It names both an option and another's column. Use `label_map` and `positions_from`."
                return None, mend
            if readings:
                return readings.pop(), ""
            # Where levels are named by numbers, another number is a mistake and not a position.
            if mapping.type == "score" and not any(map(str.isdigit, menu.names)):
                first = 0
        positions = [] if first is None else [str(first + offset) for offset in range(len(menu.names))]
        if key in positions:
            if mapping.positions_from is None:
                self._observations.add(("position", column))
            return positions.index(key), ""
        mend = "" if first is None else f"Positions run from {first} to {first + len(menu.names) - 1}. "
        if mapping.positions_from is None:
            mend += f"{suggest(text, menu.names)} Or set `criteria`, `label_map` or `positions_from`."
        return None, mend
