"""A stage that is solved in one step: each record is encoded once, and each question's head is fitted.

Many records are taken a shard at a time, so memory is bounded and time grows as the rows do. Each shard's fit
starts from the last one's, and the head is saved between them.

Shapes: N states, K outcomes, E the model's width, C = E + 1.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor

from branchwise.contract.hashing import content_key
from branchwise.contract.records import LabelledQuestion, Record
from branchwise.contract.requests import Choice
from branchwise.errors import TokenLimitError
from branchwise.loading.topics import ANY_QUESTION
from branchwise.model.linear import LinearNetwork
from branchwise.model.prose import choice_options
from branchwise.model.rendering import Rendered
from branchwise.model.words import count_affordable
from branchwise.quality.blending import Blended, draw_line, fit_blend, fit_last_layer
from branchwise.quality.members import HashedStates, MemberFit, Rows, Start
from branchwise.quality.predictions import Prediction
from branchwise.quality.regression import MAX_WHOLLY_HELD_OUT, Folds, QuestionLabels
from branchwise_pipelines.train.data.batches import Example
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.data.schedule import Step
from branchwise_pipelines.train.job import TrainingJob
from branchwise_pipelines.train.messages import Encoded, Notice, ReadingProgress
from branchwise_pipelines.train.ranks import from_every_worker, is_lead, merge_from_workers, rank, world_size
from branchwise_pipelines.train.worker import zero
from branchwise_pipelines.train.worker.passes import Passes

# A new head is pulled towards this share of the backbone's opinion, which in full outweighs a few labels.
OPINION_SHARE = 0.4
# An option that is added later keeps this share. In full it takes trained options' states from them, and at
# their share it hardly ever wins.
UNTRAINED_SHARE = 0.8
RECORDS_AT_A_TIME = 1024
# Unlabelled rows help only a question that has fewer labels than this many times their number.
MAX_LABELS_PER_UNLABELLED = 2
MAX_UNLABELLED_CHARACTERS = 2_000_000
SAVED_HEAD = "head.safetensors"


class _Asker(NamedTuple):
    """Where a question's row comes from."""

    state: int
    row: int
    name: str
    turn: int


@dataclass
class _Question:
    """One question's rows, and a request that asks it."""

    asked: LabelledQuestion
    request: Rendered
    is_ordered: bool
    labels: QuestionLabels
    askers: list[_Asker] = field(default_factory=list)


class HeadFit:
    """Fits a linear head exactly. The workers divide the records, and then the questions."""

    def __init__(
        self, model: LinearNetwork, passes: Passes, records: TrainingRecords, job: TrainingJob, blends: bool
    ) -> None:
        """Unless it `blends`, the head reads the last layer alone."""
        self._model = model
        self._passes = passes
        self._records = records
        self._job = job
        self._blends = blends
        self._render = model.renderer.bind(ANY_QUESTION.questions)
        self._fits: list[Blended] = []
        self._clear()

    def _clear(self) -> None:
        self._questions: dict[Any, _Question] = {}
        self._rendered: list[Rendered] = []
        self._vectors: list[Tensor] = []

    def take(self, step: Step, trained: set[int] | None, validation: Sequence[Record]) -> dict[str, float]:
        """Fits the head, and returns the step's metrics.

        `trained` has the states that the model has trained on, and is None if it is new. Those cannot judge
        a fit, so a model that is not new is also judged on `validation`.
        """
        self._passes.start_step()
        times = self._records.times_drawn(step)
        shards = self._records.split_shards(list(times))
        done = self._restore(step)
        progress = ReadingProgress(self._job.tell, len(times), sum(map(len, shards[:done])))
        for number, shard in list(enumerate(shards))[done:]:
            self._clear()
            is_new = trained is None and not number
            num_seen = 0
            for rows, records in self._records.read_in_turn(shard, RECORDS_AT_A_TIME):
                are_seen = [record.state_hash() in trained if trained else False for record in records]
                self._read(list(zip(rows, records, map(times.__getitem__, rows), are_seen, strict=True)))
                num_seen += sum(are_seen)
                progress.advance(len(rows))
            if trained is not None:
                self._read([(-1, record, 0, False) for record in validation])
            self._fit("new" if is_new else "tuned" if 2 * num_seen > len(shard) else "continued")
            if number + 1 < len(shards):
                self._save(step, number + 1)

        counts = [len(question.askers) for question in self._questions.values()]
        return {
            "loss": float(np.average([fit.loss for fit in self._fits], weights=counts)),
            "penalty": float(np.median([fit.penalty for fit in self._fits])),
            **self._passes.measure_speed(),
        }

    def held_out_predictions(self) -> Iterator[Prediction]:
        """Yields the answers to labelled training rows, each from a fit that had not seen the row."""
        held_out = [
            (question, question.askers[index], logits)
            for question, fit in zip(self._questions.values(), self._fits, strict=True)
            for index, logits in zip(fit.held_out_rows, fit.held_out_logits, strict=True)
        ]
        rows = sorted({asker.row for _, asker, _ in held_out})
        records = dict(zip(rows, self._records.records(rows), strict=True))
        for question, (_, row, name, turn), logits in held_out:
            record = records[row]
            if record.questions[name].is_labelled:
                logits = logits[list(map(question.labels.outcomes.index, record.questions[name].outcomes))]
                turns = turn if record.conversation else None
                yield Prediction(self._records.place(row), record, name, logits, record.split_hash(), turns)

    def _encode(self, examples: Sequence[Example]) -> None:
        self._rendered += [example.rendered for example in examples]
        self._vectors += self._passes.compute_rows(self._model.state_vectors, examples)

    def _read(self, records: Sequence[tuple[int, Record, float, bool]]) -> None:
        """Takes each record with its row, how often it counts, and whether the model has trained on it."""
        examples: list[Example] = []
        for row, record, times, is_seen in records:
            first = len(self._rendered) + len(examples)
            examples += [Example(row, record, self._render(state)) for state in record.prefixes()]
            for name, asked in record.questions.items():
                key = content_key(asked)
                if key not in self._questions and times:
                    request = self._model.renderer.render(
                        record.model_copy(update={"questions": {name: asked}})
                    )
                    is_ordered = self._blends and asked.type == "score" and len(asked.outcomes) > 2
                    self._questions[key] = _Question(
                        asked, request, is_ordered, QuestionLabels(asked.outcomes)
                    )
                for turn in range(record.num_prefixes if key in self._questions else 0):
                    self._questions[key].labels.append(asked, record, times, not is_seen)
                    self._questions[key].askers.append(_Asker(first + turn, row, name, turn + 1))
        self._encode(examples)

    def _read_names(self) -> None:
        """Gives an option that has no row its own name as one. The fit would else teach it never to win."""
        if not self._model.spec.blend or self._model.spec.blend.columns:  # a name is unlike a table's rows
            return
        (record,) = self._records.records([0])
        for question in self._questions.values():
            if question.labels.wrong or not isinstance(question.asked, Choice):
                continue
            texts = list(choice_options(question.asked))
            for option in np.flatnonzero(~np.any(question.labels.right, 0)).tolist():
                question.labels.append_example(option)
                question.askers.append(_Asker(len(self._rendered), -1, "", 1))
                self._encode([Example(0, record, self._render(texts[option]))])

    def _read_unlabelled(self) -> np.ndarray:
        """Encodes the states that have no label, if they could help, and returns their indices."""
        states = self._job.setup.fetch_dataset().unlabelled_states()
        fewest = min(len(question.askers) for question in self._questions.values())
        if fewest >= min(MAX_WHOLLY_HELD_OUT, MAX_LABELS_PER_UNLABELLED * len(states)):
            return np.arange(0)
        (record,) = self._records.records([0])
        lengths = np.cumsum([len(str(state)) for state in states])
        examples = []
        for state in states[: lengths.searchsorted(MAX_UNLABELLED_CHARACTERS)]:
            with suppress(TokenLimitError):
                examples.append(Example(0, record, self._render(state)))
        self._job.tell(Notice(f"Encoding {len(examples):,} rows that have no label"))
        first = len(self._rendered)
        for start in range(0, len(examples), RECORDS_AT_A_TIME):
            self._encode(examples[start : start + RECORDS_AT_A_TIME])
        return np.arange(first, len(self._rendered))

    def _fit(self, start: Start) -> None:
        model, questions = self._model, list(self._questions.values())
        unlabelled = np.arange(0)
        if self._blends and start == "new":
            self._read_names()
            unlabelled = self._read_unlabelled()
        self._job.tell(Notice(f"Fitting {len(questions)} question{'s' * (len(questions) > 1)}"))
        states = model.read_states(self._rendered, torch.cat(self._vectors))
        self._vectors.clear()
        if start == "new":
            with zero.gathered(model.head.learned().values(), to_change=True):
                model.weaken_opinion(UNTRAINED_SHARE)
        requests = [question.request for question in questions]
        with self._passes.evaluating():
            classifiers = [self._passes.engine(model.classifier, request).cpu() for request in requests]
        width = classifiers[0].shape[1] - 1
        self._job.tell(Encoded(list(states.texts), states.vectors_ND[:, -width:].numpy()))
        priors = [OPINION_SHARE / UNTRAINED_SHARE * own if start == "new" else own for own in classifiers]
        lines = [
            draw_line(len(own)) if one.is_ordered else None
            for one, own in zip(questions, priors, strict=True)
        ]
        if start == "new":
            priors = [
                own if line is None else line.T @ line @ own for own, line in zip(priors, lines, strict=True)
            ]
        num_options = sum(len(known.question.outcomes) for known in model.spec.questions or ())
        hashed = HashedStates(states, width, count_affordable(num_options))

        fitted = {}
        rows = None
        for index in range(rank(), len(questions), world_size()):
            question = questions[index]
            folds = Folds(question.labels)
            own = np.array([asker.state for asker in question.askers])
            if not (rows and np.array_equal(rows.indices, own)):  # most questions share their states
                rows = Rows(hashed, own, folds.is_training_N)
                wider = Rows(hashed, np.r_[own, unlabelled], torch.ones(len(own) + len(unlabelled)).bool())
            read = states.select(wider.indices.tolist())
            prior_NK = F.linear(read.vectors_ND[:, -width:], priors[index][:, :-1], priors[index][:, -1])
            prior_NK += model.blend_logits(question.request, read)
            fit = MemberFit(rows, folds, prior_NK[: len(own)], start, lines[index])
            helpers = (wider, prior_NK) if len(own) < MAX_LABELS_PER_UNLABELLED * len(unlabelled) else None
            fitted[index] = fit_blend(fit, helpers) if self._blends else fit_last_layer(fit)
        gathered = merge_from_workers(fitted)
        self._fits = [gathered[index] for index in range(len(questions))]
        changes = (fit.change for fit in self._fits)
        with zero.gathered(model.head.learned().values(), to_change=True):
            model.apply_changes(list(zip(requests, classifiers, priors, changes, strict=True)))

    def _save(self, step: Step, shards_done: int) -> None:
        with zero.gathered(self._model.head.learned().values()):
            if is_lead():
                head = {
                    name: value.detach().cpu().clone() for name, value in self._model.head.stored().items()
                }
                stored = save(head | {"shards": torch.tensor(shards_done)})
                (self._job.folder.state(step.number) / SAVED_HEAD).write_bytes(stored)

    def _restore(self, step: Step) -> int:
        """Returns how many shards an earlier attempt fitted, and takes the head that it left."""
        file = self._job.folder.state(step.number) / SAVED_HEAD
        if not from_every_worker(file.is_file())[0]:
            return 0
        head = load(file.read_bytes())
        done = int(head.pop("shards"))
        with zero.gathered(self._model.head.learned().values(), to_change=True):
            self._model.head.load_learned(head)
        self._job.tell(Notice(f"Going on from the fit of {done} shard{'s' * (done > 1)}"))
        return done
