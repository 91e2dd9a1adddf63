"""A checkpoint's manifest: all that it is, apart from tensors and the tokenizer."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from branchwise.contract.costs import ActionPolicy
from branchwise.contract.promises import PAIR, Promise
from branchwise.contract.trained import TrainedQuestion
from branchwise.errors import InputError
from branchwise.formats.onnx_export import refuse_onnx
from branchwise.formats.takeover import Takeover
from branchwise.formats.versioned import StoredFormat
from branchwise.model.spec import ModelSpec, NumberFormat
from branchwise.remote.address import Endpoint, is_url

# Version 2 only adds keys that may be left out.
CHECKPOINT_FORMAT = StoredFormat("the checkpoint", [lambda manifest: manifest], is_strict=True)
MANIFEST = "manifest.json"

GuardWarning = Literal["script", "novelty", "length", "off_topic"]
FittedPart = Literal["weights", "calibration", "escalation"]


class AnswerProfile(BaseModel):
    """How a model answered one question on its calibration records, as counts."""

    right: int
    confidence: list[int]
    """The counts by top probability, in equal bins."""
    answers: dict[str, int] = {}
    """The counts by top answer. Empty where the questions have only their type in common."""
    is_agreement: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Whether `right` counts agreement with a teacher."""


class QuestionCalibration(BaseModel):
    """How one question's logits become probabilities. What is None is as for any other question."""

    asked: TrainedQuestion
    temperature: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    biases: list[Annotated[float, Field(allow_inf_nan=False)]] = []
    """What is added to each answer's logit, in the order of the menu. Empty if the labels support none."""
    slope: float | None = Field(default=None, allow_inf_nan=False, exclude_if=lambda slope: slope is None)
    """If set, a Score's logits are replaced by a line through its levels, whose rise is this times how far
    the model's mean level is above the middle. With the biases, that places each level on the scale."""
    rows: int | None = Field(default=None, ge=1)
    """How many labelled rows speak for it, which bounds its probabilities."""
    is_unimodal: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Whether a Score's probabilities are made to fall on each side of its top level."""


class Calibration(BaseModel):
    """A model's fitted temperatures, and how it answered the records that they were fitted on."""

    temperature: float = Field(gt=0, allow_inf_nan=False)
    questions: int
    """How many questions it was fitted on."""
    finer: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    """Temperatures for a type, as `choice`, and for a type and option count, as `choice/4`."""
    profiles: dict[str, AnswerProfile] = {}
    """The profiles by question hash. Questions that seldom recur are together under their type."""
    is_agreement: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Whether it was fitted to a teacher's answers, for lack of real labels."""
    rows: int | None = Field(default=None, ge=1, exclude_if=lambda rows: rows is None)
    """How many labelled rows it rests on. No probability exceeds (rows + 1) / (rows + 2)."""
    by_question: list[QuestionCalibration] = Field(default=[], exclude_if=lambda each: not each)
    """For these questions, what holds in place of the shared temperatures."""

    def get_temperature(self, type: str, num_outcomes: int) -> float:
        return self.finer.get(f"{type}/{num_outcomes}") or self.finer.get(type) or self.temperature


UNCALIBRATED = Calibration(temperature=1.0, questions=0)


class TopicProfile(BaseModel):
    """How the guard tells that a state is off-topic. The prototypes of the known topics are stored apart."""

    share: float = Field(ge=0, lt=1)
    """The share of calibration states to flag."""
    limit: float | None = Field(default=None, allow_inf_nan=False)
    """The likeness to the known topics under which a state is flagged. None until it is calibrated."""
    has_encoder: bool
    """Whether the checkpoint holds a sentence encoder for this, since the model makes no state vector."""
    out_of_scope: list[str] = []
    """The options that mark a state as none of the known topics."""


class StateProfile(BaseModel):
    """A summary of the states that a model was trained and calibrated on. Their n-grams are stored apart."""

    letters: dict[str, int]
    """The number of letters in each script."""
    shortest: int
    longest: int
    novelty_limit: float
    some_have_no_letters: bool = False
    silenced: list[GuardWarning] = Field(default=[], exclude_if=lambda kinds: not kinds)
    """The warnings that the guard does not give."""
    topics: TopicProfile | None = Field(default=None, exclude_if=lambda topics: topics is None)


class Escalation(BaseModel):
    """The larger model that answers what this one should not, and where the line between them is."""

    to: str
    """The larger model's URI, which is never an alias, or an endpoint's URL."""
    model: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """The name by which that endpoint is asked."""
    created: datetime | None
    """When its weights were made, since another registry may have other weights under that URI."""
    fingerprint: str | None = Field(default=None, exclude_if=lambda digest: digest is None)
    """A digest of the folders that it names, which is empty if there are none. None if none was taken."""
    precision: NumberFormat | None = Field(default=None, exclude_if=lambda precision: precision is None)
    """In which it runs, and was judged. None means its own."""
    reads_words: bool = Field(default=False, exclude_if=lambda is_so: not is_so)
    """Whether a `chat:` model may reply with an option's words. If not, it was judged on its letters."""
    share: float | None = Field(default=None, ge=0, le=1)
    accuracy: float | None = Field(default=None, ge=0, le=1)
    """One of these two is the target, from which each calibration chooses `below`."""
    below: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    """A question is escalated if its top probability is under this."""
    promise: Promise | None = Field(default=None, exclude_if=lambda promise: promise is None)
    """The evidence that `accuracy` holds on new traffic. With none, it was met only on a sample."""

    @property
    def endpoint(self) -> Endpoint | None:
        return Endpoint(self.to, self.model) if is_url(self.to) else None

    def unfitted(self) -> "Escalation":
        return self.model_copy(update={"below": 0.0, "promise": self.promise and self.promise.unfitted()})


class WordsQuestion(BaseModel):
    """A question that the words tier may answer."""

    index: int = Field(ge=0)
    """Its place among the spec's questions."""
    outcomes: int = Field(ge=1)
    threshold: float = Field(ge=0, allow_inf_nan=False)
    """The words answer from this top probability, before calibration. At 0, they take any familiar state."""


class WordsTier(BaseModel):
    """A linear model of words that answers before the backbone. Its weights are stored apart."""

    questions: list[WordsQuestion] = Field(min_length=1)
    min_familiar_share: float = Field(ge=0, allow_inf_nan=False)
    min_familiar_count: float = Field(ge=0, allow_inf_nan=False)
    """A state goes on if its familiar words and pairs of words are a smaller share of it, or fewer."""
    calibration: Calibration = UNCALIBRATED


class Anchor(BaseModel):
    """The model that training held this one near, and on which tasks."""

    model: str
    tasks: list[str]


class LogPosition(BaseModel):
    """How far `retrain` read a decision log."""

    log: str
    until: datetime
    """It read every decision and outcome that the log had at this time."""


class Lineage(BaseModel):
    """The run, the data and the parent that a checkpoint came from."""

    run_id: str | None = None
    dataset: str | None = None
    """The fingerprint of the ingested data set."""
    steps: int = 0
    parent: str | None = None
    earlier_datasets: list[str] = []
    """The data sets that its ancestors trained on."""
    anchor: Anchor | None = Field(default=None, exclude_if=lambda anchor: anchor is None)
    teachers: list[str] = Field(default=[], exclude_if=lambda teachers: not teachers)
    """The models whose answers it or an ancestor trained on."""
    read: LogPosition | None = Field(default=None, exclude_if=lambda position: position is None)


class Manifest(BaseModel):
    """The contents of a checkpoint's manifest.json."""

    format_version: int = CHECKPOINT_FORMAT.version
    name: str
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    spec: ModelSpec
    weights: Literal["adapter", "full", "full+adapter", "none"]
    """Which weights the checkpoint holds besides the head."""
    precision: NumberFormat | None = Field(default=None, exclude_if=lambda precision: precision is None)
    """The precision at which `models optimize` measured and calibrated it. None leaves it to the device."""
    calibration: Calibration | None = None
    policies: list[ActionPolicy] = []
    profile: StateProfile | None = None
    escalation: Escalation | None = Field(default=None, exclude_if=lambda escalation: escalation is None)
    takeover: Takeover | None = Field(default=None, exclude_if=lambda takeover: takeover is None)
    words: WordsTier | None = Field(default=None, exclude_if=lambda words: words is None)
    lineage: Lineage = Lineage()
    fitted_states: dict[FittedPart, str] = Field(default={}, exclude_if=lambda states: not states)
    """The held-out rows that chose each part, as 32-bit hashes in base64, where they are not its run's."""

    def is_student_of(self, teacher: Escalation | None, agreement: float) -> bool:
        """Whether it is a student with that teacher and that promise."""
        takeover = self.takeover
        return takeover is not None and takeover.agreement == agreement and self.escalation == teacher

    @property
    def promises(self) -> list[tuple[str, Promise]]:
        """Each promise after its question's id, and then the pair's."""
        by_name = {policy.name: policy.promises for policy in self.policies if policy.promises}
        listed = [(name, promise) for name, promises in by_name.items() for promise in promises]
        pair = self.escalation.promise if self.escalation else None
        return [*listed, (PAIR, pair)] if pair else listed

    @property
    def temperatures(self) -> Calibration:
        return self.calibration or UNCALIBRATED

    @property
    def topics(self) -> TopicProfile | None:
        return self.profile.topics if self.profile else None

    @property
    def has_adapter(self) -> bool:
        return self.weights in ("adapter", "full+adapter")

    @property
    def has_full_weights(self) -> bool:
        return self.weights in ("full", "full+adapter")

    def with_weights(self, has_full: bool, has_adapter: bool) -> "Manifest":
        kind = "+".join(["full"] * has_full + ["adapter"] * has_adapter) or "none"
        return self.model_copy(update={"weights": kind}, deep=True)

    def write(self, folder: Path) -> None:
        scratch = folder / f".{MANIFEST}"
        scratch.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        scratch.replace(folder / MANIFEST)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        refuse_onnx(folder)
        path = folder / MANIFEST
        if (folder / "checkpoint" / MANIFEST).is_file() and not path.is_file():
            raise InputError(
                f"{folder} is not a checkpoint, but holds one. Give {folder / 'checkpoint'}, or register it "
                "with `branchwise models import`."
            )
        if not path.is_file():
            raise InputError(
                f"{folder} is not a checkpoint: it has no {MANIFEST}. A model is a checkpoint folder, "
                "models:/NAME@ALIAS, models:/NAME/VERSION, chat:HUB_ID, hub:HUB_ID or base:HUB_ID."
            )
        return CHECKPOINT_FORMAT.read(cls, path)
