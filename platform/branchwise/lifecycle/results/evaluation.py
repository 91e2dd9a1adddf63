"""The results of measuring one model."""

from typing import Any

from branchwise.lifecycle.results import Interval, Measured, ModelResult, Result

HEADLINE = ("accuracy", "nll", "brier", "ece")

Checks = dict[str, dict[str, Any]]
"""Each check's figures, by its name. A check that can fail has `passed`."""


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


class QuestionMetrics(Metrics):
    """The figures of one question, and how much of it the model handles with no person."""

    threshold: float | None
    """The top probability from which an answer counts as handled. Null if the question's costs decide."""
    handled: int
    """The number of answers that reach the threshold or, with costs, whose action is not `review`."""
    handled_wrongly: int
    """How many of those are wrong."""
    frozen_encoder: float | None = None
    """From `run`, the accuracy of a logistic regression on a frozen encoder."""


class Speed(Result):
    """How fast a model answered while it was evaluated."""

    records_a_second: float
    """From text to logits, in batches, without loading. A larger model's time is not counted."""
    device: str
    """What computed them."""


def headline(metrics: Metrics, split: str, is_agreement: bool) -> dict[str, float]:
    """Returns the figures that the registry keeps. No agreement goes under a name that truth has."""
    if is_agreement:
        return {f"{split}.agreement": metrics.accuracy, f"{split}.agreement_questions": metrics.questions}
    return {f"{split}.{name}": getattr(metrics, name) for name in (*HEADLINE, "questions")}


class TeacherAgreement(Result):
    """How often the model agrees with its teachers, on the questions that have no real label."""

    teachers: list[str]
    """The models that answered them."""
    questions: int
    """The number of those questions."""
    agreement: float
    """How often the model's most probable answer is the teacher's."""


class OutOfScope(Result):
    """What becomes of the states whose label says that they are out of scope."""

    states: int
    """The number of those states."""
    caught: float
    """The share of them that the guard flags as `off_topic`."""
    caught_or_answered: float
    """The share that it flags for any reason, or that the model itself calls out of scope."""
    false_alarms: float | None
    """The share of the other states that it flags as `off_topic`."""


class Escalations(Result):
    """How the questions were divided between the model and the larger one."""

    to: str
    """The larger model."""
    below: float
    """The top probability under which a question goes to it."""
    share: float
    """The share of the questions that it answered."""
    accuracy: float
    """The accuracy that the small model would have had alone."""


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


class FrozenBaseline(Result):
    """How a logistic regression on a frozen encoder does on the fixed questions, beside the model."""

    backbone: str
    """The encoder."""
    training_records: int
    """The number of records that the regression was fitted on. A large split is sampled."""
    questions: int
    """The number of test questions that both answered."""
    accuracy: float
    """The regression's accuracy on them."""
    model_accuracy: float
    """The model's accuracy on them."""


class Evaluation(Metrics, Measured):
    """A model's metrics on some records: overall, and in each cut that the records have."""

    temperature: float
    """The temperature of questions that have no finer one."""
    finer_temperatures: dict[str, float]
    """The temperatures of particular question types and option counts."""
    error_rate: float
    """The error rate that `automatable` allows."""
    by_question: dict[str, QuestionMetrics]
    """The metrics by question id. Past the 50 most asked, the others are together."""
    tasks: dict[str, Metrics]
    """The metrics by task."""
    types: dict[str, Metrics]
    """The metrics by question type."""
    option_counts: dict[str, Metrics]
    """The metrics by number of options."""
    state_lengths: dict[str, Metrics]
    """The metrics by the state's length in characters."""
    slices: dict[str, Metrics] = {}
    """The metrics by each value of the sources' `slices`."""
    turns: dict[str, Metrics] = {}
    """For conversations, the metrics by turn."""
    flagged: float | None = None
    """The share of states that the guard flags."""
    costs: list[CostSweep]
    """What each question's costs come to on these records."""
    trained_on: int | None = None
    """The number of these records that the model trained on. They stay in the figures."""
    checks: Checks = {}
    """Each check's figures, by its name, where a report was written."""
    report: str | None = None
    """Where the HTML report is."""
    frozen_encoder: FrozenBaseline | None = None
    """From `run`, the baseline that the recipe's `baseline` names, if it has fixed questions."""
    taught: TeacherAgreement | None = None
    """Beside real labels, the questions that only a teacher answered. No other figure counts them."""
    out_of_scope: OutOfScope | None = None
    """The guard's catch rate, if some records are out of scope."""
    escalated: Escalations | None = None
    """If the model escalates, what went to the larger one. The other figures are the pair's."""

    speed: Speed | None = None
    """How fast it answered, unless the work was spread over Ray."""

    def cuts(self) -> dict[str, dict[str, Metrics]]:
        """Returns each cut's parts, without those that only repeat the whole, a question or another part."""
        shown: list[Metrics] = [self, *self.by_question.values()]
        cuts: dict[str, dict[str, Metrics]] = {}
        for cut in ("tasks", "slices", "turns", "types", "option_counts", "state_lengths"):
            for name, part in getattr(self, cut).items():
                if not any((part.questions, part.nll) == (other.questions, other.nll) for other in shown):
                    cuts.setdefault(cut, {})[name] = part
                    shown.append(part)
        return cuts

    def headline(self, split: str) -> dict[str, float]:
        figures = headline(self, split, bool(self.agreement_with))
        if self.taught:
            figures[f"{split}.agreement"] = self.taught.agreement
            figures[f"{split}.agreement_questions"] = self.taught.questions
        if self.escalated:
            figures[f"{split}.escalated"] = self.escalated.share
        return figures


class CheckResult(ModelResult):
    """The figures of each check that ran on a model."""

    checks: Checks
    """Each check's figures, by its name. A check that can fail has `passed`."""

    @property
    def failed(self) -> list[str]:
        return [name for name, figures in self.checks.items() if figures.get("passed") is False]


class CostsResult(Measured):
    """The costs that a model was given, and what they come to on the records."""

    thresholds: list[dict[str, Any]] = []
    """The thresholds that an error rate gave."""
    costs: list[CostSweep]
    """What each question's costs come to on the records."""
