"""What mistakes cost, and the action that is therefore cheapest for an answer."""

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from branchwise.contract.json import as_text
from branchwise.contract.promises import Promise, apply_promises
from branchwise.contract.requests import Choice, Noul, Question, Score
from branchwise.contract.schema import Section
from branchwise.contract.trained import get_menu, menu_likeness, pair_options
from branchwise.errors import suggest

if TYPE_CHECKING:
    import numpy as np

REVIEW = "review"

Cost = Annotated[float, Field(ge=-1e15, le=1e15)]
Loss = Annotated[float, Field(ge=0, le=1e15)]


class Costs(Section):
    """What each kind of mistake costs for one question, in any one unit."""

    error: Loss | None = None
    """The cost of acting on any wrong answer. It applies wherever the keys below give no cost."""
    false_alarm: Loss | None = None
    """For a Noul, the cost of acting on a yes when the truth is no. Give it together with `miss`."""
    miss: Loss | None = None
    """For a Noul, the cost of acting on a no when the truth is yes. Give it together with `false_alarm`."""
    matrix: dict[str, dict[str, Cost]] = Field(default={})
    """The cost of each action under each true answer, as `{action: {answer: cost}}`. A cell left out costs
    `error`, or nothing where the action is that answer."""
    review: Loss | None = None
    """The cost of leaving the decision to a person, who is taken to be right. Giving it adds the action
    `review`."""

    @model_validator(mode="after")
    def _prices_a_mistake(self) -> Self:
        if (self.false_alarm is None) != (self.miss is None):
            raise ValueError("give both `false_alarm` and `miss`, or neither")
        if self.error is None and self.miss is None and not self.matrix:
            raise ValueError("give `error`, `false_alarm` and `miss`, or a `matrix`")
        return self


class ActionPolicy(BaseModel):
    """A question with its costs, which chooses the cheapest action for an answer."""

    name: str
    """The id that the question had when its costs were given. A request's ids need not match it."""
    question: Question
    costs: Costs
    promises: list[Promise] = Field(default=[], exclude_if=lambda promises: not promises)
    """If it has any, their thresholds choose the action, and `costs` only mirror the error rate's."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        min_actions = 2 if self.costs.review is None else 1
        if len(self.table) < min_actions:
            raise ValueError("there is only one action, so nothing to choose. Add another, or `review`")
        return self

    def find_outcome(self, name: str) -> str | None:
        """Returns the outcome that `name` means, or None.

        Letter case is ignored. A level may go by its text, and a noul's answers by yes and no.
        """
        question = self.question
        if isinstance(question, Choice):
            folded = Counter(map(str.casefold, question.outcomes))
            spellings = {
                option.casefold(): option for option in question.outcomes if folded[option.casefold()] == 1
            }
        elif isinstance(question, Score):
            spellings = {
                as_text(level).casefold(): str(number) for number, level in enumerate(question.criteria)
            }
        else:
            spellings = {"yes": "true", "true": "true", "no": "false", "false": "false"}
        return name if name in question.outcomes else spellings.get(name.casefold())

    @cached_property
    def table(self) -> dict[str, dict[str, float]]:
        """Each action's cost under each true answer. Review is not among them."""
        costs = self.costs
        outcomes = sorted(self.question.outcomes)
        table: dict[str, dict[str, float]] = {}
        if costs.error is not None:
            table = {outcome: {} for outcome in outcomes}
        if costs.miss is not None and costs.false_alarm is not None:
            if not isinstance(self.question, Noul):
                raise ValueError("`false_alarm` and `miss` are for a noul. Give `error` or a `matrix`")
            table = {"false": {"true": costs.miss}, "true": {"false": costs.false_alarm}}
        for action, row in costs.matrix.items():
            answer = self.find_outcome(action)
            if table and not answer:
                near = get_close_matches(action, outcomes, 1, 0.75)
                if near:
                    raise ValueError(
                        f"matrix.{action}: did you mean {near[0]!r}? If not, name the action otherwise"
                    )
            cells = table.setdefault(answer or action, {})
            for name, cost in row.items():
                outcome = self.find_outcome(name)
                if outcome is None:
                    raise ValueError(f"matrix.{action}: {name!r} is not an answer. {suggest(name, outcomes)}")
                cells[outcome] = cost
        if REVIEW in table and costs.review is not None:
            raise ValueError("an action is named `review` already, so give its costs in the `matrix` alone")
        for action, cells in table.items():
            for outcome in outcomes:
                default = 0.0 if outcome == action else costs.error
                if default is not None:
                    cells.setdefault(outcome, default)
                if outcome not in cells:
                    raise ValueError(f"matrix.{action} has no cost for {outcome!r}. Add it, or give `error`")
        return table

    @cached_property
    def actions(self) -> list[str]:
        return list(self.table) if self.costs.review is None else [*self.table, REVIEW]

    @cached_property
    def matrix(self) -> "np.ndarray":
        """The costs, with a row for each of `actions` and a column for each answer in sorted order."""
        import numpy as np  # recipes import this module, and their errors must not wait

        outcomes = sorted(self.question.outcomes)
        rows = [[cells[outcome] for outcome in outcomes] for cells in self.table.values()]
        if self.costs.review is not None:
            rows.append([self.costs.review] * len(outcomes))
        return np.array(rows)

    def carry_over(self, question: Question, redacted: Question | None = None) -> "ActionPolicy | None":
        """Returns these costs over that question's menu, or None if it is unlike or they leave it open.

        `redacted` is the question as the model reads it, by which its options are recognised.
        """
        read = redacted or question
        if question.type != self.question.type or not menu_likeness(self.question, read):
            return None
        pairs = pair_options(get_menu(self.question), get_menu(read))
        before = self.question.outcomes
        after = question.outcomes
        renamed = {before[known]: after[asked] for asked, known in pairs.items()}
        matrix = {}
        for action, row in self.costs.matrix.items():
            answer = self.find_outcome(action)
            if answer is None or answer in renamed:
                cells = {self.find_outcome(name): cost for name, cost in row.items()}
                matrix[action if answer is None else renamed[answer]] = {
                    new: cells[old] for old, new in renamed.items() if old in cells
                }
        content = question.model_dump(include={"type", "instructions", "criteria"})
        costs = self.costs.model_dump() | {"matrix": matrix}
        promises = [
            promise.model_copy(update={"answer": renamed.get(promise.answer or "", promise.answer)})
            for promise in self.promises
        ]
        try:
            return ActionPolicy.model_validate(
                {"name": self.name, "question": content, "costs": costs, "promises": promises}
            )
        except ValidationError:
            return None

    def rename(self, options: Sequence[str]) -> "ActionPolicy":
        """Returns a Choice's costs and promises with those names, in order. Equal names merge their options.

        A mistake about a merged option costs the most that it did for any of its parts.
        """
        names = dict(zip(self.question.outcomes, options, strict=True))
        matrix: dict[str, dict[str, float]] = {}
        for action, cells in self.table.items():
            row = matrix.setdefault(names.get(action, action), {})
            for outcome, cost in cells.items():
                if action == outcome or names.get(action) != names[outcome]:
                    row[names[outcome]] = max(cost, row.get(names[outcome], cost))
        # Without the cells that `error` gives, so that it still covers an option that is added.
        matrix = {
            action: kept
            for action, row in matrix.items()
            if (kept := {k: v for k, v in row.items() if v != (0 if k == action else self.costs.error)})
            or action not in options
        }
        question = {"type": "choice", "instructions": self.question.instructions}
        return ActionPolicy.model_validate(
            {
                "name": self.name,
                "question": question | {"criteria": dict.fromkeys(options)},
                "costs": self.costs.model_dump() | {"matrix": matrix},
                "promises": [
                    promise.model_copy(update={"answer": names.get(promise.answer or "")})
                    for promise in self.promises
                ],
            }
        )

    def infer_answer(self, action: str) -> str | None:
        """Returns the true answer under which `action` is the cheapest, if there is just one."""
        suited = [
            outcome
            for outcome in self.question.outcomes
            if min(self.table, key=lambda candidate: self.table[candidate][outcome]) == action
        ]
        return suited[0] if len(suited) == 1 else None

    def choose(self, p_NK: "np.ndarray") -> "np.ndarray":
        """Returns each row's position in `actions`. The columns are the answers in sorted order."""
        if self.promises:
            return apply_promises(self.promises, self.actions[:-1], p_NK)
        return (p_NK @ self.matrix.T).argmin(1)

    def with_promises(self, promises: Sequence[Promise]) -> "ActionPolicy":
        """Returns the question with these promises in place of its costs."""
        thresholds = [
            1.0 if promise.threshold is None else promise.threshold * (promise.answer is None)
            for promise in promises
        ]
        costs = Costs(error=1, review=1 - max(thresholds))
        return ActionPolicy(name=self.name, question=self.question, costs=costs, promises=list(promises))
