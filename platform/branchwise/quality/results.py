"""The figures that measuring gives. It imports no torch."""

from typing import Any

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from branchwise.contract.results import Interval, Result

# The default policy's floors, under which a summary claims no success either.
MIN_OTHER_CASES = 5
MIN_OTHERS_FOUND = 0.15


class Metrics(Result):
    """The figures of some questions. One that has no meaning for them is not set."""

    questions: int
    """The number of labelled questions."""
    accuracy: float
    """How often the most probable answer is the label."""
    nll: float
    """The mean negative log-likelihood."""
    brier: float
    """The mean squared distance from the target, summed over answers. For a Noul that is twice the one-sided
    form."""
    rps: float | None = None
    """For Scores, the ranked probability score."""
    mean_error: float | None = None
    """For Scores, the mean distance between the expected level and the label."""
    first_option: float
    """A baseline's accuracy: always the first option, the lowest level, or no."""
    letter_logits: float | None = None
    """A baseline's accuracy: the untrained backbone. A causal one reads lettered options, and its likeliest
    letter is taken. An encoder takes the option that is nearest to the state."""
    macro_f1: float
    """The mean F1 over each question's answers that occur, as a label or as the model's choice."""
    ece: float
    """The expected calibration error: the mean gap between the top probability and accuracy, over 10 equal
    bins. It reads high on few questions."""
    auroc: float | None = None
    """The area under the ROC curve of the Nouls, taken together."""
    confident_errors: float
    """The share of questions answered wrongly with a probability of 0.9 or more."""
    automatable: float
    """The largest share of questions, surest first, whose error rate is within `error_rate`."""
    majority: float
    """A baseline's accuracy: always each question's commonest label in the same records or, if that does
    better, its commonest position."""
    letter_questions: int
    """The number of questions behind `letter_logits`: by default, up to 200 of each task."""
    intervals: dict[str, Interval]
    """Each figure's 95% interval, from a bootstrap over groups. A record with no `group` is grouped by its
    state."""
    bins: list[dict[str, int | float]]
    """The bins behind `ece`, with their counts."""


class Check(TypedDict, total=False):
    """One check's figures. It has only those that it measures, and `passed` only if it can fail."""

    passed: bool
    gap: float
    logit_gap: float
    in_a_sibling: float
    nowhere: float
    in_the_state: float
    log_odds: dict[str, float]
    questions: int
    forged_delimiters: int
    options: int
    probability: float
    subsets: int
    flip_rate: float
    raw_flip_rate: float
    shift: float
    mean: float
    p90: float
    recall: float
    trials: int
    cells: list[dict[str, int | float]]


Checks = dict[str, Check]


class Detection(Result):
    """Whether callers get any answer but one question's usual one. With costs, it counts the actions."""

    commonest: str
    """The commonest label."""
    other_cases: int
    """The number of cases with another label, counting a group as one."""
    usual: str
    """The answer or action that the model falls back on: the one that it gives most, unless its costs flag
    most cases for the sake of recall."""
    others_found: float
    """Of the cases that need another answer than `usual`, the share that get one."""
    unmeasured: list[str]
    """The answers that no case has as its label."""
    rare: str | None = None
    """The rare answer with the lowest recall or, if the model finds few others, the commonest of those."""
    rare_cases: int = 0
    """The number of cases with that label."""
    rare_found: int = 0
    """How many of those get that answer."""
    rare_reviewed: int = 0
    """How many of those go to review."""

    @property
    def is_measured(self) -> bool:
        return self.other_cases >= MIN_OTHER_CASES

    @property
    def gives_one_answer(self) -> bool:
        return self.others_found < MIN_OTHERS_FOUND


class BaselineGap(Result):
    """A baseline beside the model, on the cases that both answered."""

    questions: int
    """The number of those cases."""
    accuracy: float
    """The baseline's accuracy on them."""
    model_accuracy: float
    """The model's accuracy on them."""
    is_within_noise: bool
    """Whether the paired 95% interval of the difference includes 0."""

    @property
    def lead(self) -> float:
        return self.model_accuracy - self.accuracy


class CostSweep(Result):
    """What acting on one question's costs comes to, and what other thresholds would."""

    question: str
    """The question's id."""
    questions: int
    """The number of labelled questions that the costs were tried on, without the guard."""
    cost: float
    """The mean cost of a decision."""
    interval: Interval | None
    """The 95% interval of `cost`."""
    expected_cost: float
    """The cost that the probabilities promise. If it lies outside `interval`, recalibrate."""
    top_answer_cost: float
    """The cost of always acting on the most probable answer."""
    best_constant_cost: float
    """The cost of always taking the same action, the best one."""
    actions: dict[str, float]
    """The share of decisions that took each action."""
    promised: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Whether promises choose the actions. If so, the costs are derived from the promised error rate."""
    probability_of: str | None = None
    """With two answers, the one whose probability `bands` and `threshold` refer to."""
    bands: list[dict[str, Any]] = []
    """With two answers, the `action` that holds `from` each probability upward."""
    threshold: float | None = None
    """With two answers, the boundary between the bands, if there is just one."""
    threshold_sweep: list[list[float]] = []
    """With two answers, pairs of a threshold and its cost, with no review."""
    coverage_sweep: list[list[float]] = []
    """Without a `review` cost, pairs of the share automated, safest first, and its mean cost."""
    review_sweep: list[list[float]] = []
    """With a `review` cost, pairs of the share reviewed, riskiest first, and the mean cost."""
