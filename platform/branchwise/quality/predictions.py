"""A model's answer to one labelled question."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from branchwise.contract.answers import StateWarning, Wire
from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.redaction import Redactor
from branchwise.contract.remembering import MAX_QUESTIONS
from branchwise.contract.requests import Question, content_json
from branchwise.decision.batch import Decisions
from branchwise.decision.decide import Tier, decide
from branchwise.decision.guard import Guard
from branchwise.decision.questions import KnownQuestions, PreparedQuestions
from branchwise.decision.scaling import TINY, Scaling
from branchwise.errors import BranchwiseError
from branchwise.formats.manifest import Calibration, Manifest

# By the id of a calibration, which its scaling keeps alive, and a question's content.
_scalings: dict[tuple[int, bytes], Scaling] = {}


@dataclass
class Prediction:
    """A model's raw logits for one labelled question, with the record that asked it."""

    place: str
    record: Record
    question_id: str
    logits: Tensor
    group: int
    turn: int | None = None
    """For a conversation, how many turns had been read."""
    letter_is_right: bool | None = None
    """Whether the untrained backbone answered rightly. None where it was not asked."""
    frozen_is_right: bool | None = None
    """The same, for the frozen-encoder baseline."""
    vector: np.ndarray | None = None
    """The state's, for the guard."""
    own_answer: int | None = None
    """If the larger model gave the logits, what the small one had answered."""
    calibration: Calibration | None = None
    """If the words or a later tier gave the logits, theirs, which holds in place of the model's."""
    backbone_logits: Tensor | None = None
    """If the words gave the logits, those that the backbone would have given."""
    is_vouched: bool = False
    """Whether the words are sure of all their questions about the state, so that its topic is not judged."""
    later_warnings: Sequence[StateWarning] = ()
    """What a later tier's guard said of the state."""
    words_is_right: bool | None = None
    """Whether the bag-of-words baseline answered rightly. None where it was not asked."""
    is_cross_validated: bool = False
    """Whether the model trained on the record, and the logits are those of a fold's fit that did not."""
    spans: Sequence[Wire] = ()
    """The explanation of its answer, if it is one of a report's worst errors."""
    manifest: Manifest | None = field(default=None, repr=False, compare=False)
    """The model's, once `attribute` has named it."""

    @property
    def question(self) -> LabelledQuestion:
        return self.record.questions[self.question_id]

    @property
    def type(self) -> str:
        return self.question.type

    @property
    def state(self) -> Any:
        return self.record.state[: self.turn] if self.turn else self.record.state

    @property
    def state_key(self) -> tuple[int, int | None]:
        """Equal for the answers about one state, while their record lives."""
        return id(self.record), self.turn

    @property
    def gold_name(self) -> str:
        return self.question.outcomes[self.gold]

    @property
    def answer_name(self) -> str:
        return self.question.outcomes[self.answer]

    @property
    def is_right(self) -> bool:
        return self.answer == self.gold

    @property
    def is_escalated(self) -> bool:
        return self.own_answer is not None

    @property
    def is_right_alone(self) -> bool:
        """Whether the small model's answer is right, even if a larger one took its place."""
        return self.own_answer == self.gold if self.is_escalated else self.is_right

    @property
    def is_by_words(self) -> bool:
        return self.backbone_logits is not None

    @property
    def target(self) -> Tensor:
        return torch.tensor(self.question.distribution(), dtype=torch.float64)

    @cached_property
    def gold(self) -> int:
        return self.question.gold()

    @cached_property
    def redacted(self) -> Question:
        """The question as the model read it."""
        if self.manifest and self.manifest.spec.redact:
            return Redactor(self.manifest.spec.redact, never_fails=True).question(self.question)
        return self.question

    @cached_property
    def answer(self) -> int:
        """The position of the answer that a caller gets, which a bias may have changed."""
        calibration = self.calibration or (self.manifest and self.manifest.calibration)
        if calibration and any(own.biases for own in calibration.by_question):
            return int(self.log_probabilities(calibration).argmax())
        return int(self.logits.argmax())

    def log_probabilities(self, calibration: Calibration) -> np.ndarray:
        calibration = self.calibration or calibration
        key = id(calibration), content_json(self.redacted)
        scaling = _scalings.get(key)
        if scaling is None:
            if len(_scalings) >= MAX_QUESTIONS:
                _scalings.clear()
            scaling = _scalings[key] = Scaling(calibration, [self.redacted])
        p_1K = scaling.apply(self.logits.double().numpy()[None].copy())
        return np.asarray(np.log(np.maximum(p_1K[0], TINY)))


def attribute(predictions: Iterable[Prediction], manifest: Manifest) -> None:
    """Names the model that gave the predictions, so that their answers follow its calibration."""
    for prediction in predictions:
        if prediction.manifest is not manifest:
            prediction.manifest = manifest
            if prediction.is_by_words and manifest.words:
                prediction.calibration = manifest.words.calibration
            for cached in ("redacted", "answer"):
                vars(prediction).pop(cached, None)


def make_predictions(
    place: str, record: Record, rows: Sequence[np.ndarray], vectors: np.ndarray | None = None
) -> Iterator[Prediction]:
    """Yields a record's predictions. `rows` are the logits for `Renderer.render_record`."""
    asked = product(range(1, record.num_prefixes + 1), record.questions)
    group = record.split_hash()
    for (count, question_id), logits in zip(asked, rows, strict=True):
        if not np.isfinite(logits).all():
            raise BranchwiseError(f"{place}: the model's answer to {question_id!r} is not finite.")
        turn = count if record.conversation else None
        vector = None if vectors is None else vectors[count - 1]
        yield Prediction(place, record, question_id, torch.tensor(logits), group, turn, vector=vector)


def _list_states(predictions: Sequence[Prediction]) -> tuple[list[Any], np.ndarray | None]:
    vectors = [each.vector for each in predictions if not (each.vector is None or each.is_vouched)]
    return [prediction.state for prediction in predictions], np.array(vectors) if vectors else None


def check_states(guard: Guard | None, predictions: Sequence[Prediction]) -> list[list[StateWarning]]:
    """Returns the guard's warnings on each prediction's state."""
    found: dict[int, list[StateWarning]] = {}
    for alike in group_by(predictions, lambda prediction: prediction.is_vouched) if guard else ():
        assert guard
        found |= {id(alike[row]): own for row, own in guard.check(*_list_states(alike)).items()}
    return [found.get(id(prediction), []) for prediction in predictions]


def decide_predictions(
    tier: Tier, known: KnownQuestions, predictions: Sequence[Prediction]
) -> Iterator[tuple[list[int], PreparedQuestions, Decisions]]:
    """Decides as for callers. Yields the rows that share a question and a calibration, with decisions."""
    alike = defaultdict(list)
    for row, prediction in enumerate(predictions):
        asked = known.prepare({"": prediction.question}).as_asked
        alike[asked, id(prediction.calibration), prediction.is_vouched].append(row)
    for (questions, *_), rows in alike.items():
        group = [predictions[row] for row in rows]
        calibrated = replace(tier, calibration=group[0].calibration or tier.calibration)
        logits = torch.stack([prediction.logits for prediction in group]).numpy()
        yield rows, questions, decide(calibrated, questions, logits, *_list_states(group))


def group_by(predictions: Iterable[Prediction], key: Callable[[Prediction], Any]) -> list[list[Prediction]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[key(prediction)].append(prediction)
    return list(groups.values())


def one_for_each_state(predictions: Iterable[Prediction]) -> list[Prediction]:
    return list({prediction.state_key: prediction for prediction in predictions}.values())
