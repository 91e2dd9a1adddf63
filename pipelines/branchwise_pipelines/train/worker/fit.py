"""A stage that is solved in one step: each record is encoded once, and each question's head is fitted.

Shapes: K outcomes, C the model's width plus 1.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from branchwise.contract.hashing import content_key
from branchwise.contract.records import Record
from branchwise.formats.manifest import Calibration
from branchwise.model.network import LinearNetwork
from branchwise.model.rendering import Rendered
from branchwise.quality import calibration
from branchwise.quality.predictions import Prediction
from branchwise.quality.regression import LabelledVectors, Regression, fit_regression
from branchwise_pipelines.train.data.batches import plain_example
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.data.schedule import Step
from branchwise_pipelines.train.messages import Notice
from branchwise_pipelines.train.ranks import from_every_worker, rank, world_size
from branchwise_pipelines.train.worker import zero
from branchwise_pipelines.train.worker.passes import Passes

# A new head is pulled towards this share of the backbone's opinion, which in full outweighs a few labels.
OPINION_SHARE = 0.4
# An option that is added later keeps this share. In full it takes trained options' states from them, and at
# their share it hardly ever wins.
UNTRAINED_SHARE = 0.8
RECORDS_AT_A_TIME = 1024
SECONDS_BETWEEN_NOTICES = 10


@dataclass
class _Question:
    """One question's rows, and a request that asks it."""

    request: Rendered
    rows: LabelledVectors
    askers: list[tuple[int, str]] = field(default_factory=list)
    """For each training row, its record's row and the question's id there."""


class HeadFit:
    """Fits a linear head exactly. The workers divide the records, and then the questions."""

    def __init__(
        self, model: LinearNetwork, passes: Passes, records: TrainingRecords, tell: Callable[[Notice], None]
    ) -> None:
        self._model = model
        self._passes = passes
        self._records = records
        self._tell = tell
        self._questions: dict[Any, _Question] = {}
        self._fits: list[Regression] = []

    def take(self, step: Step, is_new: bool, validation: Sequence[Record]) -> dict[str, float]:
        """Fits the head, and returns the step's metrics.

        A model that is not new may have seen the training records, so `validation` chooses its penalties.
        """
        started = time.perf_counter()
        self._read_training(step)
        if not is_new:
            self._read([(-1, record, 1) for record in validation], only_judges=True)

        questions = list(self._questions.values())
        self._tell(Notice(f"Fitting {len(questions)} question{'s' * (len(questions) > 1)} to convergence"))
        if is_new:
            with zero.gathered(self._model.head.learned().values(), to_change=True):
                self._model.weaken_opinion(UNTRAINED_SHARE)
        with self._passes.evaluating():
            before = [
                self._passes.engine(self._model.classifier, question.request).cpu() for question in questions
            ]
        share = OPINION_SHARE / UNTRAINED_SHARE if is_new else 1.0
        here = range(rank(), len(questions), world_size())
        fitted = {index: fit_regression(questions[index].rows, share * before[index]) for index in here}
        gathered = {index: fit for part in from_every_worker(fitted) for index, fit in part.items()}
        self._fits = [gathered[index] for index in range(len(questions))]
        with zero.gathered(self._model.head.learned().values(), to_change=True):
            for question, fit, before_KC in zip(questions, self._fits, before, strict=True):
                self._model.shift_classifier(question.request, fit.weights_KC - before_KC)

        counts = [len(question.askers) for question in questions]
        seconds = time.perf_counter() - started
        return {
            "loss": sum(fit.loss * count for fit, count in zip(self._fits, counts, strict=True))
            / sum(counts),
            "penalty": float(torch.tensor([fit.penalty for fit in self._fits]).median()),
            "seconds": seconds,
            "tokens": self._passes.tokens,
            "tokens_per_second": self._passes.tokens / seconds,
        }

    def cross_validated(self) -> Calibration | None:
        """Returns temperatures fitted to each fold's answers to the rows that it had not seen."""
        predictions = list(self._held_out_predictions())
        return calibration.fit(predictions) if predictions else None

    def _held_out_predictions(self) -> Iterator[Prediction]:
        for question, fit in zip(self._questions.values(), self._fits, strict=True):
            for index, logits in zip(fit.held_out_rows, fit.held_out_logits, strict=True):
                row, name = question.askers[index]
                (record,) = self._records.records([row])
                if record.questions[name].is_labelled:
                    logits = logits[list(map(question.rows.outcomes.index, record.questions[name].outcomes))]
                    yield Prediction(self._records.place(row), record, name, logits, record.split_hash())

    def _read_training(self, step: Step) -> None:
        times = self._records.times_drawn(step)
        rows = sorted(times)
        next_notice = time.monotonic() + SECONDS_BETWEEN_NOTICES
        for start in range(0, len(rows), RECORDS_AT_A_TIME):
            if time.monotonic() > next_notice:
                self._tell(Notice(f"Encoded {start:,} of {len(rows):,} records"))
                next_notice = time.monotonic() + SECONDS_BETWEEN_NOTICES
            chunk = rows[start : start + RECORDS_AT_A_TIME]
            pairs = zip(chunk, self._records.records(chunk), strict=True)
            self._read([(row, record, times[row]) for row, record in pairs], only_judges=False)

    def _read(self, records: Sequence[tuple[int, Record, float]], only_judges: bool) -> None:
        """Encodes the records, each given with its row and how often it counts, and files their questions."""
        renderer = self._model.renderer
        examples = [plain_example(row, record, renderer) for row, record, _ in records]
        all_vectors = self._passes.compute_rows(self._model.state_vectors, examples)
        for (row, record, times), vectors in zip(records, all_vectors, strict=True):
            asked = list(record.questions.items()) * record.num_prefixes
            for (name, question), vector in zip(asked, vectors, strict=True):
                key = content_key(question)
                if key not in self._questions:
                    if only_judges:
                        continue
                    alone = record.model_copy(update={"questions": {name: question}})
                    self._questions[key] = _Question(
                        renderer.render(alone), LabelledVectors(question.outcomes)
                    )
                self._questions[key].rows.add(vector, question, record, times, only_judges)
                if not only_judges:
                    self._questions[key].askers.append((row, name))
