"""What each step of a version's life returns. A result's dump is its command's `--json`."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

HEADLINE = ("accuracy", "nll", "brier", "ece")

Interval = list[float]
Checks = dict[str, dict[str, Any]]
"""Each check's figures, by its name. A check that can fail has `passed`."""


class Result(BaseModel):
    """The base of every command's result."""

    # Or a new figure that nobody declared here would vanish from the output.
    model_config = ConfigDict(extra="forbid")

    def dump(self) -> dict[str, Any]:
        """Returns the result as JSON values. A field that was never set is left out."""
        return self.model_dump(mode="json", exclude_unset=True)


class ModelResult(Result):
    """A result that is about one model."""

    model: str
    """The model that the result is about, such as `models:/tickets/2`."""


class Measured(ModelResult):
    """A result whose figures are against real labels or, for lack of them, against a teacher's answers."""

    agreement_with: list[str] = Field(default=[], exclude_if=lambda teachers: not teachers)
    """The teachers, if every figure is against their answers and not against real labels. Each `accuracy` is
    then called `agreement`."""

    def dump(self) -> dict[str, Any]:
        document = super().dump()
        return dict(_as_agreement(document)) if self.agreement_with else document


def _as_agreement(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_agreement, value))
    if not isinstance(value, dict):
        return value
    # Under a user's own name for a task or a slice there is always an object.
    names = {"accuracy": "agreement", "model_accuracy": "model_agreement"}
    return {
        key if isinstance(item, dict) else names.get(key, key): _as_agreement(item)
        for key, item in value.items()
    }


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


class SideFigures(Result):
    """One of two models' figures."""

    accuracy: float
    """How often the most probable answer is the label."""
    nll: float
    """The mean negative log-likelihood."""


class PairedFigures(Result):
    """Two models' figures on the same questions."""

    questions: int
    """The number of those questions."""
    first: SideFigures
    """The first model's figures."""
    second: SideFigures
    """The second model's figures."""
    intervals: dict[str, Interval]
    """For each figure, the 95% interval of the second's less the first's, from a paired bootstrap."""
    changed: int
    """The number of questions that they answer differently."""
    fixed: int
    """The number that only the second gets right."""
    broken: int
    """The number that only the first gets right."""


class ChangedAnswer(Result):
    """A question that two models answer differently."""

    change: str
    """`broken`, `fixed` or `still wrong`."""
    question: str
    """The question's id."""
    label: str
    """The right answer."""
    first: str
    """The first model's answer."""
    first_probability: float
    """Its probability for that."""
    second: str
    """The second model's answer."""
    second_probability: float
    """Its probability for that."""
    state: str
    """The state, as text."""
    place: str
    """The record's file and line."""


class ModelComparison(Measured):
    """Two models on the same records. `model` is the second."""

    first: str
    """The model that it is compared with."""
    trained_on: int
    """The number of records that are left out, since one of the two trained on them."""
    overall: PairedFigures
    """The figures of all questions together."""
    by_question: dict[str, PairedFigures]
    """The figures by question id."""
    changes: list[ChangedAnswer]
    """Every answer that changed: the broken ones first, and within each kind the surest."""


class Trial(Result):
    """How fast and how right a model is at one depth and one precision."""

    layers: int
    """The number of layers that it runs."""
    precision: str
    """`fp32`, `bf16` or `int8`."""
    is_recovered: bool
    """Whether it was trained on its parent's answers after the cut."""
    records_a_second: float
    """Its speed on this machine, from text to logits, in full passes."""
    speed_up: float
    """Its speed over the parent's."""
    accuracy: float
    """Its accuracy on the held-out questions."""
    loss: float
    """The points of accuracy that it is below the parent. A gain is negative."""
    loss_interval: Interval | None
    """The 95% interval of `loss`, from a paired bootstrap."""
    nll: float
    """The mean negative log-likelihood, at its own temperatures."""
    ece: float
    """The expected calibration error, at its own temperatures."""


class Optimization(Measured):
    """What `models optimize` tried, and what it chose. `model` is the parent if nothing was stored."""

    parent: str
    """The model that was to be made faster."""
    questions: int
    """The number of held-out questions behind each trial."""
    max_loss: float
    """The points of accuracy that the choice was allowed to lose."""
    trials: list[Trial]
    """The parent as it ran before, and then each candidate."""
    chosen: int | None
    """The place in `trials` of the fastest candidate within the loss, if any is faster than the parent."""
    test: dict[str, Metrics] = {}
    """The `parent` and the `chosen` candidate on a data set's test split, which has no say in the choice."""


@dataclass(frozen=True)
class Rule:
    """One rule of a policy, as it applied to one model."""

    name: str
    """The rule's name, which starts with its key in the policy."""
    passed: bool
    """Whether the rule holds."""
    detail: str
    """The figures that decided it."""


class Verdict(Measured):
    """Whether a model meets a policy."""

    champion: str | None
    """The version that it was compared with."""
    passed: bool
    """Whether every rule holds."""
    rules: list[Rule]
    """Each rule that was applied."""
    notes: list[str]
    """Remarks that do not change the verdict."""

    @property
    def failed_rules(self) -> list[str]:
        return [f"{rule.name}: {rule.detail}" for rule in self.rules if not rule.passed]


class Promotion(Verdict):
    """The gate's verdict, and whether the alias moved."""

    alias: str
    """The alias that was to be moved."""
    promoted: bool
    """Whether the alias now names the version."""
    report: str
    """Where the HTML report is."""


class Rollback(ModelResult):
    """The version that an alias went back to, and the one that it left."""

    alias: str
    """The alias that was moved back to `model`."""
    undone: str | None
    """The version that held the alias until now."""


class History(Result):
    """The moves of a model's aliases, oldest first."""

    history: list[dict[str, Any]]
    """Each move, with its `action`, `alias`, `version`, `previous`, `who`, `when`, `reason` and
    `failed_rules`."""


class VersionSummary(ModelResult):
    """One registered version, as a list shows it."""

    name: str
    """The registered model's name."""
    version: int
    """The version's number."""
    aliases: list[str]
    """The aliases that point at it."""
    created: str
    """When it was registered."""
    run_id: str
    """The id of its MLflow run."""
    source: str
    """Where MLflow keeps its files."""
    temperature: float
    """Its overall temperature."""
    metrics: dict[str, float]
    """Its recorded metrics, such as `test.accuracy`."""
    digest: str | None
    """The checksum of its files."""
    gate: str | None
    """The gate's latest verdict on it."""


class VersionList(Result):
    """Every registered version."""

    models: list[VersionSummary]
    """Every registered version."""


class VersionDetails(VersionSummary):
    """One registered version, with its backbone, its questions and its manifest."""

    backbone: str
    """The backbone's name."""
    questions: dict[str, dict[str, Any]]
    """The questions that it trained on, by id, with their costs."""
    manifest: dict[str, Any]
    """The checkpoint's manifest."""


class Exported(ModelResult):
    """The version that was exported, and the folder that holds it."""

    out: str
    """The folder that was written."""


class Snapshot(Result):
    """A backbone that was copied from the hub, and where the copy is."""

    backbone: str
    """The backbone's hub id."""
    revision: str | None
    """The commit that was copied."""
    snapshot: str
    """Where the copy is."""


class CanaryStarted(ModelResult):
    """The version that is now tried out, and its share of the requests."""

    share: float
    """The share of the alias's requests that it gets."""
    is_shadow: bool
    """Whether it only sees those requests, and callers never get its answers."""


class CanaryStopped(Result):
    """The version that was being tried out, if there was one."""

    stopped: str | None
    """The version whose trial was ended, if there was one."""
