"""The recipe's schema for learning without labels: the teacher, review sheets, topics and escalation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from branchwise.contract.promises import DEFAULT_CONFIDENCE, Confidence
from branchwise.contract.schema import MAY_BE_ONE, AnyCase, Chance, Count, OneOrMore, Positive, Section, Share
from branchwise.formats.manifest import GuardWarning
from branchwise.model.spec import Precision
from branchwise.remote.address import Endpoint, find_root, is_url

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

Text = Annotated[str, Field(min_length=1)]
GuessWarning = Literal["untrained_question", "untrained_option", GuardWarning]


class Teacher(Section):
    """The model that answers each question that has no label."""

    model: Text | None = None
    """Any MODEL, such as `chat:HUB_ID` or `models:/general@champion`. With `url`, it is the name that the
    endpoint knows, and left out, the endpoint's own default. `teacher: MODEL` and `teacher: URL` are the
    short forms."""
    url: Text | None = None
    """The root of a System One endpoint. Its key, if it needs one, comes from the environment variable
    `BRANCHWISE_TEACHER_KEY`."""
    weight: Positive | None = None
    """How much a record that only a teacher answered counts, beside 1 for one with a real label. Left out,
    such records together count as much as the real ones, but each from 0.02 to 1."""
    ignore_warnings: Annotated[list[Annotated[GuessWarning, AnyCase]], MAY_BE_ONE] = []
    """The warnings in spite of which an answer teaches, such as `[untrained_question, off_topic]`. Any other
    marks a guess, which trains nothing. A local model that is meant for any question adds its own: a `base:`
    model, or one whose recipe has `splits.held_out_tasks`."""
    most_calls: Annotated[int, Field(ge=0)] | None = None
    """The most calls to make, one for each state. If more are needed, the command says how many and makes
    none."""
    rate: Positive | None = None
    """With `url`, the most calls a second. The endpoint's own limit is respected in any case."""
    timeout: Positive = 120
    """With `url`, the most seconds that one reply may take."""
    precision: Annotated[Precision, AnyCase] = "auto"
    """Without `url`, the precision in which the teacher runs, as for `score`."""
    actors: Count | None = None
    """Without `url`, how many copies of the teacher run. Left out, there is one on each GPU, or else one."""

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(str(self.url), self.model, self.rate, self.timeout)

    @classmethod
    def expand(cls, document: Any) -> Any:
        if isinstance(document, str):
            return {"url" if is_url(document) else "model": document}
        return document

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if not (self.model or self.url):
            raise ValueError("give a `model` or a `url`")
        if self.url:
            self.url = find_root(self.url)
        elif is_url(self.model):
            raise ValueError("give an endpoint as `url`")
        return self


class ReviewSheet(Section):
    """A sheet that `branchwise review` wrote, and a person filled in."""

    file: Text
    """The file, or a glob. It is relative to the recipe's folder, or in an override to the working directory.
    A bare name is short for this key."""
    encoding: str = "utf-8-sig"
    """The encoding, such as `cp1252`, if a spreadsheet saved it as a CSV that is not UTF-8."""

    short_for = "file"


class OffTopic(Section):
    """How the guard tells that a state is about something that the model never trained on."""

    share: Share = 0.02
    """The share of calibration states that it flags. A higher one catches more, with more false alarms."""
    encoder: Text = SMALL_ENCODER
    """The sentence encoder that reads topics for a causal or `joint` model, and is copied into the
    checkpoint. An `apart` encoder reads them itself."""
    options: OneOrMore | None = None
    """The options that mean "none of the known topics". Their states are not learned as a topic, and the
    report says how many of them the guard catches. Left out, they are any named like `out_of_scope`, `oos` or
    `off_topic`."""


class Escalate(Section):
    """The larger model that answers what this one is unsure of, finds off-topic or never trained on."""

    to: Text
    """Any MODEL, or the root of a System One endpoint, whose key comes from `BRANCHWISE_TEACHER_KEY`. An
    alias is pinned to the version that holds it now. `escalate: MODEL` is the short form."""
    share: Chance | None = None
    """The share of calibration questions to escalate, the least sure first. With no `accuracy`, it is 0.1."""
    accuracy: Chance | None = None
    """In place of `share`: escalate as few as it takes for the pair to be this accurate on new traffic."""
    confidence: Confidence = DEFAULT_CONFIDENCE
    """The chance that `accuracy` holds."""
    precision: Annotated[Precision, AnyCase] = "auto"
    """The precision in which the larger model is judged and runs. `auto` is its own if it has one, and else
    bf16 on a GPU and fp32 on CPU."""

    short_for = "to"

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if self.share is not None and self.accuracy is not None:
            raise ValueError("give `share` or `accuracy`, not both")
        return self
