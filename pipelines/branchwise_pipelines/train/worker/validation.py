"""Judging a model in training, on a fixed sample of records."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchwise.contract.records import Record
from branchwise.errors import TokenLimitError
from branchwise.model.rendering import Renderer
from branchwise_pipelines.recipe.training import Stage
from branchwise_pipelines.train.data.batches import Example, plain_example
from branchwise_pipelines.train.objectives import importance_weights
from branchwise_pipelines.train.reward import Reward
from branchwise_pipelines.train.worker.loss import Labels

FEWEST_TO_JUDGE = 20
# A gain in log-likelihood counts from this many nats, and this many standard errors above that.
LEAST_GAIN = 0.01
STANDARD_ERRORS = 1.64

LogitsOf = Callable[[Sequence[Example]], list[Tensor]]


def _stacked(logits: Sequence[Tensor]) -> Tensor:
    return pad_sequence([row for rows in logits for row in rows], batch_first=True, padding_value=-torch.inf)


class Validation:
    """One look at the model as it is now."""

    def __init__(self, records: Sequence[Record], renderer: Renderer, logits_of: LogitsOf) -> None:
        self._renderer = renderer
        self._logits_of = logits_of
        self._examples = [plain_example(row, record, renderer) for row, record in enumerate(records)]
        self._logits = logits_of(self._examples)

    def metrics(self, stage: Stage, reward: Reward | None) -> dict[str, float]:
        """A stage that maximises a reward has a `reward`, and is judged by that in place of `loss`."""
        logits_QK = _stacked(self._logits)
        labels = Labels.of(self._examples)
        values = {"loss": labels.cross_entropy(logits_QK)}
        if reward:
            values["reward"] = reward.of(logits_QK[None], self._examples)[0]
        elif stage.objective == "feedback":
            # The chance that an answer drawn from the model is right; from a log, an estimate of it.
            weights_F = importance_weights(
                logits_QK[labels.logged_F], labels.actions_F, labels.propensities_F, stage.propensity_clip
            )
            mean = labels.outcomes_F.mean()
            right_Q = (logits_QK.softmax(-1) * labels.targets_QK).sum(-1)
            values["reward"] = labels.on_feedback(right_Q, mean + weights_F * (labels.outcomes_F - mean))
        weights = [example.record.weight for example in self._examples for _ in example.asked]
        metrics = {name: fmean(value_Q.tolist(), weights) for name, value_Q in values.items()}
        asked = (question for example in self._examples for question in example.asked)
        answers = zip(asked, logits_QK.argmax(-1).tolist(), strict=True)
        if right := [question.gold() == answer for question, answer in answers if question.is_labelled]:
            metrics["accuracy"] = sum(right) / len(right)
        return metrics

    def ignoring_the_state(self) -> list[str]:
        """The questions that are answered about as well from another record's state."""
        pairs = self._with_other_states()
        # Where records share a question, another record's answer is the answer from its state.
        known = {
            key: row
            for example, logits in zip(self._examples, self._logits, strict=True)
            for key, row in zip(example.rendered.question_keys, logits, strict=True)
        }
        unknown = [
            other for _, other in pairs if not all(key in known for key in other.rendered.question_keys)
        ]
        for example, logits in zip(unknown, self._logits_of(unknown), strict=True):
            known.update(zip(example.rendered.question_keys, logits, strict=True))

        gains = defaultdict(list)
        answers = defaultdict(set)
        for own, other in pairs:
            count = len(own.record.questions)
            labels = Labels.of([other])
            swapped = _stacked([known[key][None] for key in other.rendered.question_keys])[
                :, : labels.targets_QK.shape[1]
            ]
            gain_Q = labels.cross_entropy(swapped) - labels.cross_entropy(self._logits[own.row][-count:])
            for name, gain in zip(own.record.questions, gain_Q.tolist(), strict=True):
                gains[own.record.task, name].append(gain)
                question = own.record.questions[name]
                answers[own.record.task, name].add(question.gold() if question.is_labelled else own.row)
        # Where every record has the same answer, another record's state serves as well as its own.
        judged = {
            key: torch.tensor(found)
            for key, found in gains.items()
            if len(found) >= FEWEST_TO_JUDGE and len(answers[key]) > 1
        }
        return [
            f"{name!r} in {task}"
            for (task, name), gain in judged.items()
            if gain.mean() - STANDARD_ERRORS * gain.std() / len(gain) ** 0.5 < LEAST_GAIN
        ]

    def _with_other_states(self) -> list[tuple[Example, Example]]:
        by_task = defaultdict(list)
        pairs = []
        for example in self._examples:
            by_task[example.record.task].append(example)
        for examples in by_task.values():
            for own, other in zip(examples, [*examples[1:], examples[0]], strict=True):
                record = own.record.model_copy(update={"state": other.record.state, "conversation": False})
                with suppress(TokenLimitError):
                    pairs.append((own, plain_example(own.row, record, self._renderer)))
        return pairs
