"""Answering a large set of labelled records on Ray Data, for `evaluate` and the gate."""

from collections.abc import Iterator

from branchwise.cluster.resources import Capacity
from branchwise.contract.answers import Wire
from branchwise.contract.records import Record, SourcedRecords
from branchwise.lifecycle.predictor import LocalPredictor, Predictor, score_records
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import Engine
from branchwise.model.scores import Scores
from branchwise.quality.predictions import Prediction
from branchwise.quality.results import Checks
from branchwise_pipelines.cluster.actors import answer_in_actors
from branchwise_pipelines.cluster.ray_data import actor_pool

RECORDS_A_BLOCK = 256


def _score(engine: Engine, numbered: list[tuple[int, str, str]]) -> dict[int, Scores]:
    records = [(place, Record.model_validate_json(text)) for _, place, text in numbered]
    return {numbered[0][0]: Scores.join(score_records(engine, records))}


def _run_checks(model: ResolvedModel, records: SourcedRecords, effort: int) -> Checks:
    return LocalPredictor().checks(model.fetched_here(), records, effort)


def _ask_by_letter(
    model: ResolvedModel, predictions: list[Prediction], max_questions: int
) -> list[bool | None]:
    LocalPredictor().ask_by_letter(model, predictions, max_questions)
    return [prediction.letter_is_right for prediction in predictions]


def _explain(model: ResolvedModel, predictions: list[Prediction]) -> list[list[Wire]]:
    return LocalPredictor().explain(model.fetched_here(), predictions)


class RayPredictor(Predictor):
    """Runs a model on Ray, and loads none in this process, which may be on a cluster's head."""

    def __init__(self, actors: int | None) -> None:
        self._pool = actor_pool(actors)

    def checks(self, model: ResolvedModel, records: SourcedRecords, effort: int = 1) -> Checks:
        return dict(Capacity.of_cluster("training").run(_run_checks, model, records, effort))

    def ask_by_letter(self, model: ResolvedModel, predictions: list[Prediction], max_questions: int) -> None:
        if not max_questions:
            return
        verdicts = Capacity.of_cluster("training").run(_ask_by_letter, model, predictions, max_questions)
        for prediction, is_right in zip(predictions, verdicts, strict=True):
            prediction.letter_is_right = is_right

    def explain(self, model: ResolvedModel, predictions: list[Prediction]) -> list[list[Wire]]:
        return list(Capacity.of_cluster("training").run(_explain, model, predictions))

    def score(self, model: ResolvedModel, records: SourcedRecords) -> Iterator[Scores]:
        if not records:
            return
        texts = [(number, place, record.as_json()) for number, (place, record) in enumerate(records)]
        batches = (texts[start : start + RECORDS_A_BLOCK] for start in range(0, len(texts), RECORDS_A_BLOCK))
        early: dict[int, Scores] = {}
        wanted = 0
        for answers in answer_in_actors(lambda: model.fetched_here().engine(), _score, batches, self._pool):
            early |= answers
            while wanted in early:
                scores = early.pop(wanted)
                yield scores
                wanted += len(scores)
