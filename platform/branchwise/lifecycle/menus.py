"""Two versions whose menus differ: each is asked the menu that it knows, and is measured on the later one.

Shapes: K the options of the later menu.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from branchwise.artifacts.ref import VersionRef
from branchwise.contract.records import (
    LabelledChoice,
    LabelledQuestion,
    Record,
    SourcedRecords,
    select_questions,
)
from branchwise.contract.taxonomy import Taxonomy
from branchwise.contract.trained import TrainedQuestion
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.lifecycle.predictor import Predictor
from branchwise.lifecycle.records import make_fairness_test
from branchwise.loading.resolve import ResolvedModel
from branchwise.loading.taxonomy import fetch_taxonomies
from branchwise.quality.predictions import Prediction

# What a version gives an option that it lacks. At 0, one such label would make its log loss infinite.
UNKNOWN_PROBABILITY = 1e-3
ASKED_OWN_MENU = (
    "Each version is asked the menu that it knows, and its answers count under their later names."
)

logger = logging.getLogger(__name__)


def _find_successor(known: TrainedQuestion, others: Taxonomy) -> TrainedQuestion | None:
    """Returns the same question among `others`, if that is later: it renames options, or only adds some."""
    later = others.find(known.question, known.id)
    if later is None:
        return None
    menu = known.question.outcomes
    if set(later.renamed).difference(later.question.outcomes).intersection(menu):
        return later
    kept = set(later.rename(menu))
    added = [option for option in later.question.outcomes if option not in kept]
    if kept <= set(later.question.outcomes) and (added or later.renamed):
        return later.model_copy(update={"renamed": later.renamed | {option: option for option in added}})
    return None


def share_taxonomy(first: Taxonomy, second: Taxonomy) -> Taxonomy:
    """Returns the menus on which two versions are compared. Of each question, that is the later."""
    shared = {known.id: known for known in [*first.questions, *second.questions]}
    for earlier, later in ((second, first), (first, second)):
        for known in earlier.questions:
            if successor := _find_successor(known, later):
                shared.pop(known.id, None)
                shared[successor.id] = successor
    return Taxonomy(shared.values())


def find_menus(first: ResolvedModel, second: ResolvedModel) -> Taxonomy:
    return share_taxonomy(first.questions.taxonomy, second.questions.taxonomy)


def fetch_later_taxonomy(model: ResolvedModel) -> Taxonomy:
    """Returns the model's menus as the champion, or else the latest version, has changed them."""
    own = model.questions.taxonomy
    if not (isinstance(model.ref, VersionRef) and own.questions):
        return own
    champion, latest = fetch_taxonomies(model.ref.name)
    shared = share_taxonomy(own, champion)
    menus = [[known.question for known in taxonomy.questions] for taxonomy in (own, shared)]
    return share_taxonomy(own, latest) if menus[0] == menus[1] else shared


def _as_known(model: ResolvedModel, name: str, asked: LabelledQuestion, shared: Taxonomy) -> LabelledQuestion:
    later = shared.find_changed(asked, name)
    if not (later and set(later.question.outcomes) <= set(asked.outcomes)):
        return asked
    for known in model.questions.taxonomy.questions:
        if shared.find_changed(known.question, known.id) is later:
            menu = known.question.outcomes
            if set(menu) == set(later.question.outcomes):
                break
            # Its label is never read.
            return LabelledChoice(**dict(known.question), label=menu[0], taught_by=asked.taught_by)
    return asked


def use_own_menus(model: ResolvedModel, records: SourcedRecords, shared: Taxonomy) -> SourcedRecords:
    """Returns the records with the model's own menus in place of later ones, and so with no true labels."""
    if not shared:
        return list(records)

    def rewrite(record: Record) -> Record:
        questions = {name: _as_known(model, name, asked, shared) for name, asked in record.questions.items()}
        return record if questions == record.questions else record.model_copy(update={"questions": questions})

    return [(place, rewrite(record)) for place, record in records]


def make_fairness_test_across(
    model: ResolvedModel, shared: Taxonomy
) -> Callable[[Record, LabelledQuestion], bool]:
    """Does as `make_fairness_test`, for each question as the model would be asked it."""
    is_fair = make_fairness_test(model)

    def is_fair_as_known(record: Record, question: LabelledQuestion) -> bool:
        name = next(name for name, asked in record.questions.items() if asked is question)
        return is_fair(record, _as_known(model, name, shared.conform(record).questions[name], shared))

    return is_fair_as_known if shared else is_fair


def fair_records_across(
    records: SourcedRecords, shared: Taxonomy, models: Iterable[ResolvedModel]
) -> SourcedRecords:
    for model in models:
        records = select_questions(records, make_fairness_test_across(model, shared))
    return records


def _remap(model: ResolvedModel, prediction: Prediction, record: Record, shared: Taxonomy) -> Prediction:
    """Returns the prediction for `record`'s menu. A merged option has the probability of all its parts."""
    asked = record.questions[prediction.question_id]
    later = shared.find_changed(asked, prediction.question_id)
    if not later or asked.outcomes == prediction.question.outcomes:
        return replace(prediction, record=record)
    names = later.rename(prediction.question.outcomes)
    parts = np.array(asked.outcomes, object)[:, None] == np.array(names, object)
    p_K = parts @ np.exp(prediction.log_probabilities(model.manifest.temperatures))
    p_K = np.where(parts.any(1), p_K, UNKNOWN_PROBABILITY * p_K.max())
    own = prediction.own_answer
    return replace(
        prediction,
        record=record,
        logits=torch.tensor(np.log(p_K / p_K.sum()), dtype=prediction.logits.dtype),
        calibration=UNCALIBRATED,
        backbone_logits=None,
        own_answer=None if own is None else int(parts[:, own].argmax()),
    )


def _remap_all(
    model: ResolvedModel, predictions: Sequence[Prediction], records: Iterable[Record], shared: Taxonomy
) -> list[Prediction]:
    """`records` has each prediction's, with the menus that are wanted. Its state stays as it was read."""
    rewritten: dict[int, Record] = {}
    remapped = []
    for prediction, record in zip(predictions, records, strict=True):
        read = prediction.record
        own = rewritten.setdefault(id(read), read.model_copy(update={"questions": record.questions}))
        remapped.append(_remap(model, prediction, own, shared))
    return remapped


def conform_predictions(
    model: ResolvedModel, predictions: list[Prediction], shared: Taxonomy
) -> list[Prediction]:
    """Returns answers to records of any age as answers to the shared menus."""
    records = (shared.conform(prediction.record) for prediction in predictions)
    return _remap_all(model, predictions, records, shared) if shared else predictions


def predict_across(
    predictor: Predictor, model: ResolvedModel, records: SourcedRecords, shared: Taxonomy
) -> list[Prediction]:
    """Does as `predictor.predict`, for records that may have later menus than the model."""
    return restore_menus(
        model, predictor.predict(model, use_own_menus(model, records, shared)), records, shared
    )


def restore_menus(
    model: ResolvedModel, predictions: list[Prediction], records: SourcedRecords, shared: Taxonomy
) -> list[Prediction]:
    """Returns the answers to `use_own_menus` of the records, as answers to the records themselves."""
    asked = (record for _, record in records for _ in range(record.num_prefixes * len(record.questions)))
    return _remap_all(model, predictions, asked, shared) if shared else predictions


def find_later_menus(model: ResolvedModel, records: SourcedRecords) -> Taxonomy:
    """Returns a later version's menus, if the records have them."""
    own = {option for known in model.questions.taxonomy.questions for option in known.question.outcomes}
    asked = (question for _, record in records for question in record.questions.values())
    if all(question.type != "choice" or own.issuperset(question.outcomes) for question in asked):
        return Taxonomy()
    shared = fetch_later_taxonomy(model)
    if use_own_menus(model, records, shared) == list(records):
        return Taxonomy()
    logger.info("These labels have a later version's names. %s", ASKED_OWN_MENU)
    return shared
