"""The promotion policy's schema. Its defaults are in policy.yaml."""

from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Literal

from pydantic import Field

from branchwise.contract.schema import AnyCase, Section, validated
from branchwise.errors import InputError, error_prefix
from branchwise.formats.yaml import Versioned, read_mapping, yaml_format

DEFAULT = Path(__file__).with_name("policy.yaml")
_NOT_LIMITS = {"confidence", "when_unsure"}

Fraction = Annotated[float, Field(ge=0, le=1)] | None
Amount = Annotated[float, Field(ge=0)] | None


class Floors(Section):
    """The least that a version must reach. `null` turns a limit off, and one not measurable fails."""

    questions: Annotated[int, Field(ge=0)] | None
    """The fewest labelled questions that the version may be judged on."""
    calibration_questions: Annotated[int, Field(ge=0)] | None
    """The fewest questions that its temperature may have been fitted on."""
    real_labels: Annotated[int, Field(ge=0)] | None
    """The fewest real labels that it may be judged on. With 30 or more here, no version passes on its
    agreement with a teacher."""
    accuracy: Fraction
    """The lowest share of questions whose most probable answer is the label."""
    accuracy_over_majority: Annotated[float, Field(ge=-1, le=1)] | None
    """How far its accuracy must be above that of always giving each question's commonest label."""
    macro_f1: Fraction
    """The lowest mean F1 over the answers, in which a rare answer counts as much as a common one."""
    automatable: Fraction
    """The lowest share of questions, taken surest first, that it must answer with at most 5% wrong."""
    needle_recall: Fraction
    """The lowest share of passwords that it must find in long filler text. Chance is 0.25."""

    def by_split(self) -> dict[str, int]:
        """Returns the fewest labelled questions in each split that the gate depends on."""
        return {"validation": self.questions or 0, "calibration": self.calibration_questions or 0}


class Ceilings(Section):
    """The most that a version may reach. `null` turns a limit off, and one not measurable fails."""

    ece: Fraction
    """The highest expected calibration error: the mean gap between the top probability and accuracy. It reads
    high on few questions."""
    nll: Amount
    """The highest mean negative log-likelihood of the labels, which punishes confident mistakes most."""
    brier: Amount
    """The highest Brier score: the mean squared distance between the probabilities and the label."""
    confident_errors: Fraction
    """The highest share of questions answered wrongly with a probability of 0.9 or more."""
    escalated: Fraction
    """The highest share of questions that it may hand to a larger model."""
    flip_rate: Fraction
    """The highest share of Choices whose winner changes when a caller reorders the options."""
    raw_flip_rate: Fraction
    """The highest share of Choices whose winner changes with the order, if options are not sorted first."""
    subset_flip_rate: Fraction
    """The highest share of shortened menus in which the whole menu's winner no longer wins."""
    irrelevant_shift: Amount
    """The highest mean change in the top two options' log-odds when an unrelated option is added."""


class Margins(Section):
    """How much worse than the champion, or than its start, a version may be on the same questions."""

    accuracy: Fraction
    """How far the version's accuracy may fall below the other model's. `null` turns this comparison off."""
    nll: Amount
    """How far its negative log-likelihood may rise above the other model's. `null` turns this comparison
    off."""
    confidence: Annotated[float, Field(ge=0.5, le=0.995)]
    """The confidence of each end of the interval around a difference. A higher one needs more records to
    reach a finding."""
    when_unsure: Annotated[Literal["pass", "refuse"], AnyCase]
    """Whether to `pass` or `refuse` when the records cannot tell if the version is within the margin."""


class QuestionLimits(Section):
    """What each question must reach by itself. `null` turns a limit off."""

    other_cases: Annotated[int, Field(ge=0)] | None
    """The fewest cases whose label is not the question's commonest, counting a group as one."""
    skill: Fraction
    """The share of log loss that it must remove, beside always giving the answers' frequencies. Its
    probabilities must also follow the labels more closely than chance would."""
    recall: Fraction
    """Of the cases that need another answer than the one that it gives most, the lowest share that must get
    one. With costs or promises, this counts its actions."""
    ece: Fraction
    """The calibration error that it must not clearly exceed."""
    escalation_loss: Fraction
    """If it escalates, the accuracy that the pair must not clearly lose to the small model alone."""
    confidence: Annotated[float, Field(ge=0.5, le=0.995)]
    """How sure the gate must be that there is skill, or that `ece` or `escalation_loss` is exceeded."""

    @property
    def standard_errors(self) -> float:
        return NormalDist().inv_cdf(self.confidence)


class Policy(Versioned):
    """The rules that a version must pass to be promoted."""

    stored_as = yaml_format("the policy")

    calibrated: bool
    """Whether the version must have a fitted temperature."""
    keeps_costs: bool
    """Whether the version must have costs for every question for which the champion has them. Without them,
    callers would lose `x_action`."""
    keeps_promises: bool
    """Whether the version must have a threshold for each error rate, recall, precision or accuracy that it
    was given as a target."""
    checks: list[Annotated[Literal["isolation", "packed", "forgery"], AnyCase]]
    """The checks of the model's mechanism that the version must pass."""
    at_least: Floors
    """The lower limits on the version's metrics and checks."""
    at_most: Ceilings
    """The upper limits on the version's metrics and checks."""
    per_question: QuestionLimits
    """The limits on each question, with sampling error allowed for."""
    overall: Margins
    """How much worse than the champion the version may be, over all the questions."""
    per_task: Margins
    """How much worse than the champion the version may be on any one task."""
    anchored: Margins
    """How much worse than the model that it started from the version may be, on each task that its recipe
    anchored."""


def load_policy(path: Path | None = None) -> Policy:
    """Returns the default policy, with the changes in the file at `path` if one is given."""
    document = read_mapping(DEFAULT)
    changes = read_mapping(path) if path else {}
    for key, value in changes.items():
        default = document.get(key)
        if value is None and isinstance(default, dict | list):
            raise InputError(f"{path}: `{key}` is empty. Fill it in, remove it, or write `{key}: off`.")
        if str(value).lower() == "off" and isinstance(default, dict | list):
            value = [] if isinstance(default, list) else dict.fromkeys(default.keys() - _NOT_LIMITS)
        if isinstance(value, dict) and isinstance(default, dict):
            value = default | value
        document[key] = value
    with error_prefix(str(path or DEFAULT)):
        return validated(Policy, document)
