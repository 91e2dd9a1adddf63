"""Which of the given records are distilled on, which judge the candidates, and which fit them."""

import logging
from dataclasses import dataclass

from branchwise.contract.hashing import content_key
from branchwise.contract.records import SourcedRecords
from branchwise.contract.trained import nearest
from branchwise.errors import InputError
from branchwise.lifecycle.held_out import is_set_aside
from branchwise.lifecycle.records import (
    Data,
    fair_records,
    gate_records,
    held_out_records,
    labelled_only,
    load_records,
    unseen,
    whole_dataset,
)
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.family import get_traits
from branchwise.quality import truth

# With fewer, one changed answer is more than the default loss.
FEW_HELD_OUT = 200
# Enough to tell half a point. Every candidate answers them all.
MAX_HELD_OUT = 3000
# The default policy asks for as many.
MIN_QUESTIONS = 30
# Training on fewer does more harm than good.
MIN_TO_DISTIL = 50

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordRoles:
    """The records for each step. Neither the parent nor any candidate trains on a held-out one."""

    distillation: SourcedRecords
    held_out: SourcedRecords
    calibration: SourcedRecords
    """Those of the held-out records that are not kept for the gate, unless they are too few."""
    test: SourcedRecords
    unasked: list[str]
    """The ids of the model's questions that no held-out record asks."""
    covers_the_model: bool
    """Whether the held-out records ask all that the model is meant to answer."""
    promised: SourcedRecords = ()
    """Held-out records that choose nothing but the thresholds of the model's promises."""
    is_cross_validated: bool = False
    """Whether training records stand in for held-out ones. They can judge only the parent's own weights."""
    folded: SourcedRecords = ()
    """Other training records with cross-validated answers. They too fit and judge the parent's weights."""
    for_words: SourcedRecords = ()
    """What a words tier trains on. It answers those that were cross-validated out of fold."""


def _hash_states(records: SourcedRecords) -> set[int]:
    return {record.state_hash() for _, record in records}


def _sort_by_group(records: SourcedRecords) -> SourcedRecords:
    """Returns them in an order that is random and always the same, with each group together."""
    return sorted(records, key=lambda pair: pair[1].split_hash())


def _divide(records: SourcedRecords, trained: set[int]) -> tuple[SourcedRecords, SourcedRecords]:
    """Returns the records that the model trained on, and the others. If most are new, those are halved."""
    new = _sort_by_group(unseen(records, trained))
    seen = unseen(records, _hash_states(new))
    if len(new) < max(len(seen), 2 * FEW_HELD_OUT):
        return seen, new
    boundary = new[min(len(new) // 2, MAX_HELD_OUT)][1].split_hash()
    held_out = [pair for pair in new if pair[1].split_hash() <= boundary]
    return [*seen, *new[len(held_out) :]], held_out


def _find_unasked(model: ResolvedModel, records: SourcedRecords) -> list[str]:
    spec = model.manifest.spec
    trained = [known for known in spec.questions or () if not known.superseded]
    asked = {content_key(each): each for _, record in records for each in record.questions.values()}
    matches = filter(None, (nearest(trained, question) for question in asked.values()))
    found = {id(match.trained) for match in matches if match.is_same_question}
    is_imported = get_traits(spec).is_imported
    return [known.id for known in trained if id(known) not in found and not (is_imported and known.varies)]


def assign_roles(data: Data, model: ResolvedModel) -> RecordRoles:
    trained = model.states_known_to_either()
    for_the_gate = _hash_states(unseen(gate_records(model), trained))
    test: SourcedRecords = []
    if dataset := whole_dataset(data):
        distillation: SourcedRecords = list(dataset.records("train"))
        validation, calibration, test = (
            held_out_records(dataset, split, trained) for split in ("validation", "calibration", "test")
        )
        held_out = _sort_by_group([*validation, *calibration])
        for_the_gate |= _hash_states(validation)
    else:
        distillation, held_out = _divide(load_records(data, "calibration"), trained)
    promised = []
    if model.manifest.promises:
        promised = [pair for pair in unseen(held_out, for_the_gate) if is_set_aside(pair[1])]
        held_out = unseen(held_out, _hash_states(promised))
    stand_ins: SourcedRecords = []
    if truth.count_questions(held_out) < MIN_QUESTIONS:
        stand_ins = fair_records(labelled_only(distillation), model)
        held_out = _sort_by_group([*held_out, *stand_ins])
    if not held_out:
        raise InputError(
            f"{data} has no held-out records: the model or an ancestor trained on all that could judge it. "
            "Give the whole data set that `run` named, or rows that the model has not seen."
        )
    held_out = truth.select_judged_records(held_out)[:MAX_HELD_OUT]
    are_taught = bool(truth.only(held_out, are_taught=True))
    test = truth.only(test, are_taught)
    if (questions := truth.count_questions(held_out)) < MIN_QUESTIONS:
        raise InputError(
            f"{data} has {questions} held-out questions, too few to calibrate on. "
            f"Give {MIN_QUESTIONS} or more."
        )
    if len(held_out) < FEW_HELD_OUT:
        logger.warning(
            "Warning: %d held-out records are too few to measure a small loss. Give %d or more.",
            len(held_out),
            FEW_HELD_OUT,
        )
    distillation = unseen(distillation, for_the_gate | _hash_states([*held_out, *test, *promised]))
    calibration = unseen(held_out, for_the_gate)
    unasked = _find_unasked(model, held_out)
    folded = [] if stand_ins else fair_records(labelled_only(distillation), model)
    folded = [pair for pair in _sort_by_group(folded) if pair[1].is_among(trained)]
    folded = truth.only(folded, are_taught=are_taught)[:MAX_HELD_OUT]
    return RecordRoles(
        distillation if len(distillation) >= MIN_TO_DISTIL else [],
        held_out,
        calibration if truth.count_questions(calibration) >= MIN_QUESTIONS else held_out,
        test,
        unasked,
        # A chat model or a published one is meant for questions that no data foresees.
        covers_the_model=not (unasked or get_traits(model.manifest.spec).is_imported),
        promised=promised,
        is_cross_validated=bool(stand_ins),
        folded=folded,
        for_words=[*(pair for pair in held_out if pair[1].is_among(trained)), *_sort_by_group(distillation)],
    )
