"""The results of measuring one model."""

from typing import Any

from branchwise.contract.results import Measured, ModelResult, Result
from branchwise.quality.results import BaselineGap, Checks, CostSweep, Detection, Metrics

HEADLINE = ("accuracy", "nll", "brier", "ece")


class QuestionMetrics(Metrics):
    """The figures of one question, and how much of it the model handles with no person."""

    threshold: float | None
    """The top probability from which an answer counts as handled. Null if the question's costs decide."""
    handled: int
    """The number of answers that reach the threshold or, with costs, whose action is not `review`."""
    handled_wrongly: int
    """How many of those are wrong."""
    highest_error_rate: float | None
    """The top of the 95% interval of the share that are wrong, counting a group as one."""
    detection: Detection
    """Whether the model finds the rarer answers."""
    frozen_encoder: float | None = None
    """From `run`, the accuracy of a logistic regression on a frozen encoder."""
    bag_of_words: float | None = None
    """Where a report was written, the accuracy of a logistic regression on TF-IDF of words and word pairs."""
    baselines: dict[str, BaselineGap]
    """Each of `majority`, `letter_logits`, `frozen_encoder` and `bag_of_words`, beside the model."""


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
    """A model's metrics on some records: overall, and in each breakdown that the records have."""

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
    cross_validated: bool = False
    """Whether the records are training records, each answered by a fit that had not seen it."""
    checks: Checks = {}
    """Each check's figures, by its name, where a report was written."""
    report: str | None = None
    """Where the HTML report is."""
    frozen_encoder: FrozenBaseline | None = None
    """From `run`, the baseline that the recipe's `baseline` names, if it has fixed questions."""
    bag_of_words: BaselineGap | None = None
    """Where a report was written, a logistic regression on TF-IDF, fitted on the model's training records."""
    promises: list[str] = []
    """A sentence on each promise that the model makes, or cannot."""
    taught: TeacherAgreement | None = None
    """Beside real labels, the questions that only a teacher answered. No other figure counts them."""
    out_of_scope: OutOfScope | None = None
    """The guard's catch rate, if some records are out of scope."""
    escalated: Escalations | None = None
    """If the model escalates, what went to the larger one. The other figures are the pair's."""

    speed: Speed | None = None
    """How fast it answered, unless the work was spread over Ray or the engine did not run."""

    def breakdowns(self) -> dict[str, dict[str, Metrics]]:
        """Returns each breakdown's parts, but none that repeats the whole, a question or another part."""
        shown: list[Metrics] = [self, *self.by_question.values()]
        breakdowns: dict[str, dict[str, Metrics]] = {}
        for kind in ("tasks", "slices", "turns", "types", "option_counts", "state_lengths"):
            for name, part in getattr(self, kind).items():
                if not any((part.questions, part.nll) == (other.questions, other.nll) for other in shown):
                    breakdowns.setdefault(kind, {})[name] = part
                    shown.append(part)
        return breakdowns

    def headline(self, split: str) -> dict[str, float]:
        figures = headline(self, split, bool(self.agreement_with))
        if self.taught:
            figures[f"{split}.agreement"] = self.taught.agreement
            figures[f"{split}.agreement_questions"] = self.taught.questions
        if self.cross_validated:
            figures[f"{split}.cross_validated_questions"] = self.questions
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
