"""What mistakes cost, and the action that is therefore cheapest for an answer."""

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from branchwise.contract.json import as_text
from branchwise.contract.requests import Choice, Noul, Question, Score
from branchwise.contract.schema import Section
from branchwise.contract.trained import menu_likeness, menu_of, pair_options
from branchwise.errors import suggest

if TYPE_CHECKING:
    import numpy as np

REVIEW = "review"

Cost = Annotated[float, Field(ge=-1e15, le=1e15)]
Loss = Annotated[float, Field(ge=0, le=1e15)]


class Costs(Section):
    error: Loss | None = None
    """Of acting on a wrong answer, wherever the keys below do not say."""
    false_alarm: Loss | None = None
    miss: Loss | None = None
    matrix: dict[str, dict[str, Cost]] = Field(default={})
    """By action, then by the true answer."""
    review: Loss | None = None

    @model_validator(mode="after")
    def _prices_a_mistake(self) -> Self:
        if (self.false_alarm is None) != (self.miss is None):
            raise ValueError("give both `false_alarm` and `miss`, or neither")
        if self.error is None and self.miss is None and not self.matrix:
            raise ValueError("give `error`, `false_alarm` and `miss`, or a `matrix`")
        return self


class ActionPolicy(BaseModel):
    name: str
    """The id that the question had when its costs were given. A request's ids need not match it."""
    question: Question
    costs: Costs

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if len(self.table) + (self.costs.review is not None) < 2:
            raise ValueError("there is only one action, so nothing to choose. Add another, or `review`")
        return self

    def _outcome(self, name: str) -> str | None:
        """In any letter case. A level may go by its text, and a noul's answers by yes and no."""
        question = self.question
        spellings = {}
        if isinstance(question, Choice):
            folded = Counter(map(str.casefold, question.outcomes))
            spellings = {own.casefold(): own for own in question.outcomes if folded[own.casefold()] == 1}
        elif isinstance(question, Score):
            spellings = {as_text(level).casefold(): str(n) for n, level in enumerate(question.criteria)}
        elif isinstance(question, Noul):
            spellings = {"yes": "true", "true": "true", "no": "false", "false": "false"}
        return name if name in question.outcomes else spellings.get(name.casefold())

    @cached_property
    def table(self) -> dict[str, dict[str, float]]:
        """Each action's cost under each true answer. Review is not among them."""
        costs = self.costs
        outcomes = sorted(self.question.outcomes)
        given: dict[str, dict[str, float]] = {}
        if costs.error is not None:
            given = {outcome: {} for outcome in outcomes}
        if costs.miss is not None and costs.false_alarm is not None:
            if not isinstance(self.question, Noul):
                raise ValueError("`false_alarm` and `miss` are for a noul. Give `error` or a `matrix`")
            given = {"false": {"true": costs.miss}, "true": {"false": costs.false_alarm}}
        for action, row in costs.matrix.items():
            if given and not self._outcome(action) and (near := get_close_matches(action, outcomes, 1, 0.75)):
                raise ValueError(
                    f"matrix.{action}: did you mean {near[0]!r}? If not, name the action otherwise"
                )
            cells = given.setdefault(self._outcome(action) or action, {})
            for name, cost in row.items():
                if (outcome := self._outcome(name)) is None:
                    raise ValueError(f"matrix.{action}: {name!r} is not an answer. {suggest(name, outcomes)}")
                cells[outcome] = cost
        if REVIEW in given and costs.review is not None:
            raise ValueError("an action is named `review` already, so give its costs in the `matrix` alone")
        for action, cells in given.items():
            for outcome in outcomes:
                if (default := 0.0 if outcome == action else costs.error) is not None:
                    cells.setdefault(outcome, default)
                if outcome not in cells:
                    raise ValueError(f"matrix.{action} has no cost for {outcome!r}. Add it, or give `error`")
        return given

    @cached_property
    def actions(self) -> list[str]:
        return [*self.table, *([] if self.costs.review is None else [REVIEW])]

    @cached_property
    def matrix(self) -> "np.ndarray":
        """A row for each of `actions`, and a column for each answer, in sorted order."""
        import numpy as np  # recipes import this module, and their errors must not wait

        outcomes = sorted(self.question.outcomes)
        rows = [[cells[outcome] for outcome in outcomes] for cells in self.table.values()]
        return np.array(rows + [[self.costs.review] * len(outcomes)] * (self.costs.review is not None))

    def carried_to(self, question: Question) -> "ActionPolicy | None":
        """The same costs over that question's menu. None for another menu, or one that they leave open."""
        if question.type != self.question.type or not menu_likeness(self.question, question):
            return None
        pairs = pair_options(menu_of(self.question), menu_of(question))
        before = self.question.outcomes
        after = question.outcomes
        renamed = {before[known]: after[asked] for asked, known in pairs.items()}
        matrix = {}
        for action, row in self.costs.matrix.items():
            answer = self._outcome(action)
            if answer is None or answer in renamed:
                cells = {self._outcome(name): cost for name, cost in row.items()}
                matrix[action if answer is None else renamed[answer]] = {
                    new: cells[old] for old, new in renamed.items() if old in cells
                }
        content = question.model_dump(include={"type", "instructions", "criteria"})
        costs = self.costs.model_dump() | {"matrix": matrix}
        try:
            return ActionPolicy.model_validate({"name": self.name, "question": content, "costs": costs})
        except ValidationError:
            return None

    def answer_behind(self, action: str) -> str | None:
        """The true answer that makes it the best action, if there is just one."""
        suited = [
            outcome
            for outcome in self.question.outcomes
            if min(self.table, key=lambda own: self.table[own][outcome]) == action
        ]
        return suited[0] if len(suited) == 1 else None

    def cheapest(self, outcomes: Sequence[str], probabilities: Sequence[float]) -> str:
        in_order = [probability for _, probability in sorted(zip(outcomes, probabilities, strict=True))]
        return self.actions[int((self.matrix @ in_order).argmin())]
