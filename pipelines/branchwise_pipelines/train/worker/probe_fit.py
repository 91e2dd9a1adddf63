"""A `head` stage of a chat model or a published one, which reads each record once and fits probes.

Shapes: N rows, L layers, E the model's width, K outcomes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.contract.records import Record
from branchwise.contract.trained import nearest
from branchwise.errors import InputError
from branchwise.model.probed import ProbedNetwork
from branchwise.model.spec import Probe
from branchwise.quality.blending import Blended
from branchwise.quality.predictions import Prediction
from branchwise.quality.probing import continue_probe, fit_probe, list_layers
from branchwise.quality.regression import Folds, QuestionLabels
from branchwise_pipelines.train.data.batches import plain_example
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.data.schedule import Step
from branchwise_pipelines.train.job import TrainingJob
from branchwise_pipelines.train.messages import Notice, ReadingProgress
from branchwise_pipelines.train.ranks import merge_from_workers, rank, world_size
from branchwise_pipelines.train.worker.passes import Passes

RECORDS_A_WORKER = 32


@dataclass
class _Question:
    """One question's rows."""

    labels: QuestionLabels
    askers: list[tuple[int, Record, str, int]] = field(default_factory=list)
    """Each one's row, record, question id and turn."""
    states: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)


class ProbeFit:
    """Fits probes exactly. The workers divide the records, and then the questions."""

    def __init__(
        self, model: ProbedNetwork, passes: Passes, records: TrainingRecords, job: TrainingJob
    ) -> None:
        self._model = model
        self._passes = passes
        self._records = records
        self._job = job
        config = model.backbone.config
        self._width: int = config.hidden_size
        self._probes = list(model.spec.probes or ())
        self._weights = list(model.probe_weights)
        self._num_inherited = len(self._probes)
        self._layers = sorted(
            {*list_layers(config.num_hidden_layers), *(each.layer for each in self._probes)}
        )
        self._questions: dict[int, _Question] = {}
        self._fits: dict[int, Blended] = {}

    def take(self, step: Step, trained: set[int]) -> dict[str, float]:
        """Fits the probes, and returns the step's metrics. `trained` has the model's earlier states."""
        self._passes.start_step()
        times = self._records.times_drawn(step)
        rows = sorted(times.keys() - self._records.anchored(times))
        chunks = list(self._records.read_in_turn(rows, RECORDS_A_WORKER * world_size()))
        self._add_blank_probes([record for _, records in chunks for record in records])
        progress = ReadingProgress(self._job.tell, len(rows))
        for chunk_rows, records in chunks:
            examples = list(map(partial(plain_example, renderer=self._model.renderer), chunk_rows, records))
            read = self._passes.compute_rows(partial(self._model.read_for_probes, self._layers), examples)
            for row, record, outputs in zip(chunk_rows, records, read, strict=True):
                self._add_rows(row, record, outputs, times[row], record.state_hash() not in trained)
            progress.advance(len(records))

        own = {number: self._fit(number) for number in list(self._questions)[rank() :: world_size()]}
        for number, fitted in merge_from_workers(own).items():
            self._probes[number], self._weights[number], self._fits[number] = fitted
        self._model.use_probes(self._probes, self._weights)
        for number in self._fits:
            probe = self._probes[number]
            reads = f"layer {probe.layer}" if self._weights[number][:, :-1].any() else "no layer"
            beside = " beside the model's own answer" if probe.own_weight else ", and needs no later one"
            self._job.tell(Notice(f"The head of {probe.asked.id!r} reads {reads}{beside}."))
        counts = [len(self._questions[number].askers) for number in self._fits]
        return {
            "loss": float(np.average([fit.loss for fit in self._fits.values()], weights=counts)),
            **self._passes.measure_speed(),
        }

    def _add_blank_probes(self, records: list[Record]) -> None:
        """Gives each question that has none a blank probe, so that it is read as it will be served."""
        known = self._model.spec.questions or ()
        for record in records:
            for name, asked in record.questions.items():
                match = nearest(known, asked)
                if not match or match.trained.is_wildcard:
                    raise InputError(
                        f"{name!r} has no fixed menu, so it gets no head. Train with `tune: lora`."
                    )
                if not any(probe.asked.is_same_as(match.trained) for probe in self._probes):
                    self._probes.append(Probe(asked=match.trained, layer=self._layers[0], own_weight=1))
                    self._weights.append(torch.zeros(len(match.trained.question.outcomes), self._width + 1))
        self._model.use_probes(self._probes, self._weights)

    def _add_rows(self, row: int, record: Record, outputs: Tensor, times: float, can_judge: bool) -> None:
        asked = product(range(1, record.num_prefixes + 1), record.questions.items())
        for (turn, (name, question)), output in zip(asked, outputs, strict=True):
            use = self._model.spec.find_probe(question)
            # A replayed question may have an earlier, shorter menu.
            if not use or len(use.columns) < len(use.question.outcomes):
                continue
            order = np.argsort(use.columns).tolist()
            rows = self._questions.setdefault(use.number, _Question(QuestionLabels([])))
            rows.labels.outcomes = [question.outcomes[index] for index in order]
            rows.labels.append(question, record, times, can_judge)
            rows.askers.append((row, record, name, turn))
            states, logits = output.tensor_split([len(self._layers) * self._width])
            rows.states.append(states.view(-1, self._width).half())
            rows.logits.append(logits[order])

    def _fit(self, number: int) -> tuple[Probe, Tensor, Blended]:
        probe, rows = self._probes[number], self._questions[number]
        states = dict(zip(self._layers, torch.stack(rows.states, 1), strict=True))
        logits_NK, folds = torch.stack(rows.logits), Folds(rows.labels)
        is_scale = probe.asked.question.type == "score" and logits_NK.shape[1] > 2
        layer = probe.layer
        if number < self._num_inherited:
            blended = continue_probe(states[layer], logits_NK, folds, is_scale)
        else:
            layer, blended = fit_probe(states, logits_NK, folds, is_scale)
        change = blended.change
        weights = torch.cat([change.vectors_DK.T, change.bias_K[:, None]], 1)
        weights = (
            F.pad(weights, (self._width + 1 - weights.shape[1], 0)) + change.scale * self._weights[number]
        )
        fitted = Probe(asked=probe.asked, layer=layer, own_weight=change.scale * probe.own_weight)
        return fitted, weights.contiguous(), blended

    def held_out_predictions(self) -> Iterator[Prediction]:
        """Yields the answers to labelled training rows, each from a fit that had not seen the row."""
        for number, fit in self._fits.items():
            for index, logits in zip(fit.held_out_rows, fit.held_out_logits, strict=True):
                row, record, name, turn = self._questions[number].askers[index]
                use = self._model.spec.find_probe(record.questions[name])
                if use and record.questions[name].is_labelled:
                    turns = turn if record.conversation else None
                    place = self._records.place(row)
                    yield Prediction(place, record, name, logits[use.columns], record.split_hash(), turns)
