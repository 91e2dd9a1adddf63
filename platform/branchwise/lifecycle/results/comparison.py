"""The results of setting models side by side, in `models compare` and `models optimize`."""

from branchwise.contract.results import Interval, Measured, Result
from branchwise.quality.results import Metrics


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
    notes: list[str] = []
    """Which answers' names differ between the two, and how they were compared."""


class Trial(Result):
    """How fast and how right a model is at one depth and one precision, with or without a words tier."""

    layers: int
    """The number of layers that it runs."""
    precision: str
    """`fp32`, `bf16` or `int8`."""
    is_recovered: bool
    """Whether it was trained on its parent's answers after layers were dropped."""
    words: dict[str, float] = {}
    """If it has a words tier, the share of each question's answers that this gives, by question id."""
    words_alone: float = 0.0
    """The share of records that the words answer wholly, and that never reach the backbone."""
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
    is_worse_calibrated: bool = False
    """Whether that error is clearly above the parent's, which rules it out."""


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
