"""Judging a model in training, on a fixed sample of records."""

from collections import Counter, defaultdict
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

MIN_TO_JUDGE = 20
# A gain in log-likelihood counts from this many nats, and this many standard errors above that.
MIN_GAIN = 0.01
STANDARD_ERRORS = 1.64
# The answers besides the commonest must be this share of the sample, or this many.
MIN_OTHER_SHARE = 0.2
MIN_OTHERS = 50

ComputeLogits = Callable[[Sequence[Example]], list[Tensor]]


def _stacked(logits: Sequence[Tensor]) -> Tensor:
    return pad_sequence([row for rows in logits for row in rows], batch_first=True, padding_value=-torch.inf)


def _are_varied(answers: Sequence[int]) -> bool:
    """Where nearly all records have one answer, another's state serves even a good model almost as well."""
    others = len(answers) - max(Counter(answers).values())
    return others >= min(MIN_OTHER_SHARE * len(answers), MIN_OTHERS)


class Validation:
    """One look at the model as it is now."""

    def __init__(self, records: Sequence[Record], renderer: Renderer, compute_logits: ComputeLogits) -> None:
        self._renderer = renderer
        self._compute_logits = compute_logits
        self._examples = [plain_example(row, record, renderer) for row, record in enumerate(records)]
        self._logits = compute_logits(self._examples)

    def metrics(self, stage: Stage, reward: Reward | None) -> dict[str, float]:
        """Returns the metrics. A stage that maximises a reward gets `reward`, which outranks `loss`."""
        logits_QK = _stacked(self._logits)
        labels = Labels.build(self._examples)
        values = {"loss": labels.cross_entropy(logits_QK)}
        if reward:
            values["reward"] = reward.compute(logits_QK[None], self._examples)[0]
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
        right = defaultdict(list)
        for question, answer in zip(asked, logits_QK.argmax(-1).tolist(), strict=True):
            if question.is_labelled:
                right["agreement" if question.taught_by else "accuracy"].append(question.gold() == answer)
        return metrics | {name: fmean(verdicts) for name, verdicts in right.items()}

    def ignoring_the_state(self) -> list[str]:
        """Returns the questions that are answered about as well from another record's state."""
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
        for example, logits in zip(unknown, self._compute_logits(unknown), strict=True):
            known.update(zip(example.rendered.question_keys, logits, strict=True))

        gains = defaultdict(list)
        answers = defaultdict(list)
        for original, other in pairs:
            record = original.record
            labels = Labels.build([other])
            swapped_QK = _stacked([known[key][None] for key in other.rendered.question_keys])
            swapped_QK = swapped_QK[:, : labels.targets_QK.shape[1]]
            original_QK = self._logits[original.row][-len(record.questions) :]
            gain_Q = labels.cross_entropy(swapped_QK) - labels.cross_entropy(original_QK)
            for name, gain in zip(record.questions, gain_Q.tolist(), strict=True):
                gains[record.task, name].append(gain)
                question = record.questions[name]
                answers[record.task, name].append(question.gold() if question.is_labelled else original.row)
        judged = {
            key: torch.tensor(question_gains)
            for key, question_gains in gains.items()
            if len(question_gains) >= MIN_TO_JUDGE and _are_varied(answers[key])
        }
        return [
            f"{name!r} in {task}"
            for (task, name), gain in judged.items()
            if gain.mean() - STANDARD_ERRORS * gain.std() / len(gain) ** 0.5 < MIN_GAIN
        ]

    def _with_other_states(self) -> list[tuple[Example, Example]]:
        by_task = defaultdict(list)
        pairs = []
        for example in self._examples:
            by_task[example.record.task].append(example)
        for examples in by_task.values():
            for original, other in zip(examples, [*examples[1:], examples[0]], strict=True):
                record = original.record.model_copy(
                    update={"state": other.record.state, "conversation": False}
                )
                with suppress(TokenLimitError):
                    pairs.append((original, plain_example(original.row, record, self._renderer)))
        return pairs
