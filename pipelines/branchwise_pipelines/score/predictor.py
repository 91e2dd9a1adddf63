"""Answering a large set of labelled records on Ray Data, for `evaluate` and the gate."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow
import ray

from branchwise.cluster.resources import Capacity, require_assigned_gpu
from branchwise.contract.records import Record, SourcedRecords
from branchwise.lifecycle.predictor import LocalPredictor, Predictor, score_records
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import Engine
from branchwise.model.scores import Scores
from branchwise.quality.predictions import Prediction
from branchwise_pipelines.cluster.ray_data import actor_pool, as_result, quieten_ray_data, results_of

RECORDS_A_BLOCK = 256


class _Answerer:
    def __init__(self, model: ResolvedModel) -> None:
        self._model = model

    @cached_property
    def _engine(self) -> Engine:
        """The engine, loaded at first use: in the constructor, Ray would hide why it cannot be."""
        require_assigned_gpu()
        return self._model.fetched_here().engine()

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        records = [(row["place"], Record.model_validate_json(row["record"])) for row in block.to_pylist()]
        return as_result({block["number"][0].as_py(): Scores.join(score_records(self._engine, records))})


def _checks(model: ResolvedModel, records: SourcedRecords, effort: int) -> dict[str, Any]:
    return LocalPredictor().checks(model.fetched_here(), records, effort)


def _by_letter(model: ResolvedModel, predictions: list[Prediction], most: int) -> list[bool | None]:
    LocalPredictor().ask_by_letter(model, predictions, most)
    return [prediction.letter_is_right for prediction in predictions]


class RayPredictor(Predictor):
    """Runs a model on Ray, and loads none in this process, which may be on a cluster's head."""

    def __init__(self, actors: int | None) -> None:
        self._pool = actor_pool(actors)

    def checks(self, model: ResolvedModel, records: SourcedRecords, effort: int = 1) -> dict[str, Any]:
        return dict(Capacity.of_cluster("training").run(_checks, model, records, effort))

    def ask_by_letter(self, model: ResolvedModel, predictions: list[Prediction], most: int) -> None:
        verdicts = Capacity.of_cluster("training").run(_by_letter, model, predictions, most) if most else []
        for prediction, is_right in zip(predictions, verdicts, strict=False):
            prediction.letter_is_right = is_right

    def score(self, model: ResolvedModel, records: SourcedRecords) -> Iterator[Scores]:
        if not records:
            return
        quieten_ray_data()
        table = pyarrow.table(
            {
                "number": range(len(records)),
                "place": [place for place, _ in records],
                "record": pyarrow.array((record.as_json() for _, record in records), pyarrow.large_string()),
            }
        )
        starts = range(0, len(records), RECORDS_A_BLOCK)
        blocks = [table.slice(start, RECORDS_A_BLOCK) for start in starts]
        answered = ray.data.from_arrow(blocks).map_batches(
            _Answerer,
            fn_constructor_args=(model,),
            batch_size=None,
            batch_format="pyarrow",
            **self._pool,
        )
        early: dict[int, Scores] = {}
        wanted = 0
        for answers in results_of(answered):
            early |= answers
            while wanted in early:
                scores = early.pop(wanted)
                yield scores
                wanted += len(scores)
