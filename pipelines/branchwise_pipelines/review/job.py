"""`branchwise review`: from rows and a model to a sheet."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from branchwise.contract.records import Record, SourcedRecords
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import ResolvedModel
from branchwise.loading.topics import frozen_encoder
from branchwise.model.engine import EncodeStates
from branchwise.model.family import get_traits
from branchwise.storage.location import Location
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.review import ReviewResult, sheet
from branchwise_pipelines.review.mistakes import likely_wrong, second_opinions
from branchwise_pipelines.review.picking import margin, most_instructive
from branchwise_pipelines.review.sheet import SheetRow

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReviewSettings:
    """How many rows to choose, among how many, and by which encoder."""

    rows: int
    random_share: float
    pool: int
    encoder: str | None = None
    seed: int = 0


def _real_labels(record: Record) -> list[bool]:
    return [question.has_real_label for question in record.questions.values()]


def _one_for_each_state(records: SourcedRecords) -> list[tuple[str, Record]]:
    return list({record.state_hash(): (place, record) for place, record in reversed(records)}.values())[::-1]


def _sampled(records: SourcedRecords, what: str, settings: ReviewSettings) -> list[tuple[str, Record]]:
    """Returns the records in random order, as far as the pool."""
    if len(records) > settings.pool:
        counts = f"{settings.pool:,} of the {len(records):,}"
        logger.info("Looking at %s %s rows. --pool changes that.", counts, what)
    return random.Random(settings.seed).sample(records, min(settings.pool, len(records)))


def _rows_to_label(
    model: ResolvedModel,
    unlabelled: SourcedRecords,
    known: SourcedRecords,
    settings: ReviewSettings,
    predictor: LocalPredictor,
    frozen: Callable[[], EncodeStates],
) -> list[SheetRow]:
    if not unlabelled:
        return []
    shuffled = _sampled(unlabelled, "unlabelled", settings)
    count = min(settings.rows, len(shuffled))
    num_random = round(settings.random_share * count)
    # With no suggestion, which would pull a person towards the model and flatter it in the test.
    drawn = [SheetRow("random", place, record, {}) for place, record in shuffled[:num_random]]
    pool = [
        (place, record.model_copy(update={"conversation": False})) for place, record in shuffled[num_random:]
    ]
    if count == num_random:
        return drawn

    suggestions: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    own_vectors = {}
    for prediction in predictor.predict_alone(model, pool):
        if not prediction.question.has_real_label:
            log_p = prediction.log_probabilities(model.manifest.temperatures)
            suggestions[id(prediction.record)][prediction.question_id] = log_p
        own_vectors[id(prediction.record)] = prediction.vector
    has_vectors = all(vector is not None for vector in own_vectors.values()) and not settings.encoder
    encode = predictor.state_encoder(model) if has_vectors else frozen()
    states = [record.state for _, record in pool]
    vectors = np.array(list(own_vectors.values()) if has_vectors else encode(states))
    others = [record.state for _, record in [*known[: settings.pool], *shuffled[:num_random]]]
    other_vectors = encode(others).reshape(len(others), vectors.shape[1])
    margins = np.array([min(map(margin, suggestions[id(record)].values())) for _, record in pool])
    has_learned = bool(known or model.manifest.lineage.dataset)
    picked = most_instructive(vectors, margins, other_vectors, count - num_random, has_learned, settings.seed)
    return [*drawn, *(SheetRow("teach", *pool[row], suggestions[id(pool[row][1])]) for row in picked)]


def _rows_to_check(
    model: ResolvedModel,
    labelled: SourcedRecords,
    settled: set[int],
    settings: ReviewSettings,
    predictor: LocalPredictor,
    frozen: Callable[[], EncodeStates],
) -> list[SheetRow]:
    if all(record.state_hash() in settled for _, record in labelled):
        return []
    records = _sampled(labelled, "labelled", settings)
    rows: dict[int, SheetRow] = {}
    for opinion in likely_wrong(records, second_opinions(model, records, predictor, frozen)):
        place, record = records[opinion.row]
        state = record.state_hash()
        if state not in settled and (state in rows or len(rows) < settings.rows):
            row = rows.setdefault(state, SheetRow("check", place, record, {}))
            if row.record is record:
                row.suggestions[opinion.question_id] = opinion.log_probabilities
    return list(rows.values())


def review(
    model: ResolvedModel, records: SourcedRecords, reviewed: set[int], out: Location, settings: ReviewSettings
) -> ReviewResult:
    """Writes the sheet. `reviewed` are the states of earlier sheets, which are not listed again."""
    if model.checkpoint:
        reviewed = reviewed | model.checkpoint.reviewed_states()
    labelled = [(place, record) for place, record in records if all(_real_labels(record))]
    settled = reviewed | {record.state_hash() for _, record in labelled}
    states = _one_for_each_state(records)
    unlabelled = [(place, record) for place, record in states if record.state_hash() not in settled]
    known = [(place, record) for place, record in states if record.state_hash() in settled]

    spec = model.manifest.spec
    own_encoder = spec.backbone.pinned_name if get_traits(spec).embeds_states else None
    encoder = settings.encoder or own_encoder or SMALL_ENCODER
    frozen = cache(lambda: frozen_encoder(encoder))
    predictor = LocalPredictor()
    to_label = _rows_to_label(model, unlabelled, known, settings, predictor, frozen)
    listed = reviewed | {row.record.state_hash() for row in to_label}
    with_any_label = [(place, record) for place, record in records if any(_real_labels(record))]
    rows = [*_rows_to_check(model, with_any_label, listed, settings, predictor, frozen), *to_label]
    if rows:
        out.write_bytes(sheet.as_csv(rows) if out.name.lower().endswith(".csv") else sheet.as_excel(rows))
    else:
        logger.info("No row needs a look: none lacks a label, and no label looks wrong. No sheet is written.")
    return ReviewResult(
        model=model.uri,
        out=str(out) if rows else None,
        unlabelled=len(unlabelled),
        labelled=len(known),
        **{part: sum(row.part == part for row in rows) for part in ("teach", "random", "check")},
    )
