"""Keeping real labels apart from a teacher's answers. No figure is ever measured on both."""

from collections.abc import Iterable, Sequence

from branchwise.contract.records import SourcedRecords, select_questions
from branchwise.quality.predictions import Prediction

# The gate's usual floor. With fewer real labels, a teacher's many answers say more.
MIN_REAL_LABELS = 30


def list_teachers(predictions: Iterable[Prediction]) -> list[str]:
    return sorted({each.question.taught_by for each in predictions if each.question.taught_by})


def real_and_taught(predictions: Iterable[Prediction]) -> tuple[list[Prediction], list[Prediction]]:
    real: list[Prediction] = []
    taught: list[Prediction] = []
    for prediction in predictions:
        (taught if prediction.question.taught_by else real).append(prediction)
    return real, taught


def select_judged(predictions: Iterable[Prediction], enough: int = MIN_REAL_LABELS) -> list[Prediction]:
    """Returns those with real labels or, if these are too few, those with a teacher's answers."""
    real, taught = real_and_taught(predictions)
    return real if len(real) >= min(enough, len(taught)) else taught


def only(records: SourcedRecords, are_taught: bool) -> SourcedRecords:
    """Returns the records with just the questions that a teacher answered, or just the others."""
    return select_questions(records, lambda _, question: bool(question.taught_by) == are_taught)


def count_questions(records: SourcedRecords) -> int:
    return sum(len(record.questions) * record.num_prefixes for _, record in records)


def select_judged_records(records: SourcedRecords) -> SourcedRecords:
    """Does as `select_judged`, for records."""
    real, taught = only(records, are_taught=False), only(records, are_taught=True)
    return real if count_questions(real) >= min(MIN_REAL_LABELS, count_questions(taught)) else taught


def share_right(predictions: Sequence[Prediction]) -> float:
    return sum(prediction.is_right for prediction in predictions) / len(predictions)
