"""The plainest alternative to any model: TF-IDF of words and word pairs, under a logistic regression."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from branchwise.contract.json import as_text
from branchwise.contract.records import Record
from branchwise.contract.requests import MAX_OPTIONS
from branchwise.lifecycle.records import find_dataset
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality import truth
from branchwise.quality.predictions import Prediction, group_by
from branchwise.quality.regression import find_fold

MAX_RECORDS = 20_000
MAX_CHARACTERS = 3_000_000
# Folds are fitted until they have answered this many cases of a question.
MAX_CROSS_VALIDATED = 1000
# Scripts that put no space between words: Thai, Lao, Burmese, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# A word, or else one character of those scripts, an emoji or a telling sign.
_TOKEN = rf"[^\W{_UNSPACED}]+|[^\s\x00-\x7f]|[!?$%]"

logger = logging.getLogger(__name__)


class _Row(NamedTuple):
    state: str
    wording: str
    label: str
    fold: int


def _read_rows(training: Iterable[Record]) -> dict[tuple[str, str], list[_Row]]:
    """Returns the labelled rows by task and question id, as far as the budget."""
    rows = defaultdict(list)
    characters = 0
    for record in training:
        state, fold = as_text(record.state), find_fold(record)
        for name, question in record.questions.items():
            if question.is_labelled:
                label = question.outcomes[question.gold()]
                rows[record.task, name].append(_Row(state, as_text(question.instructions), label, fold))
        characters += len(state)
        if characters > MAX_CHARACTERS:
            break
    return rows


def _score(features: Any, labels: np.ndarray, asked: Any) -> Iterator[dict[str, float]]:
    """Yields a score for each label, for each row of `asked`."""
    from sklearn.linear_model import LogisticRegression

    # One against the rest, in the dual: several times as fast as a softmax over so many features.
    # Unbalanced, a few dozen long texts would all get the commonest of several labels.
    names = np.unique(labels).tolist()
    weight = "balanced" if len(names) > 2 else None
    regression = LogisticRegression(
        C=10, class_weight=weight, solver="liblinear", dual=True, tol=0.5, random_state=0
    )
    columns = [np.zeros(asked.shape[0])] if len(names) < 3 else []
    with warnings.catch_warnings(action="ignore"):  # a baseline need not converge
        columns += [
            regression.fit(features, labels == name).decision_function(asked)
            for name in names[len(columns) :]
        ]
    return (dict(zip(names, row, strict=True)) for row in np.transpose(columns).tolist())


def ask_bag_of_words(model: ResolvedModel, predictions: Sequence[Prediction]) -> None:
    """Sets `words_is_right` for each question in the model's own data set, if the storage still has that.

    A cross-validated prediction is answered by a fit without its fold, as the model's was.
    """
    if dataset := find_dataset(model.manifest.lineage.dataset):
        logger.info("Fitting the bag-of-words baseline")
        answer_from_words(
            dataset.download().sample("train", MAX_RECORDS), truth.select_judged(predictions, 1)
        )


def answer_from_words(training: Iterable[Record], predictions: Sequence[Prediction]) -> None:
    """Does as `ask_bag_of_words`, from records in a random order."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    by_question = _read_rows(training)
    fitted: dict[tuple[str, ...], tuple[Any, Any]] = {}
    for asked in group_by(predictions, lambda each: (each.record.task, each.question_id)):
        rows = by_question[asked[0].record.task, asked[0].question_id]
        if not 0 < len({row.label for row in rows}) <= MAX_OPTIONS:
            continue
        varies = len({row.wording for row in rows}) > 1
        # The mark is a word that even an empty state has.
        texts = tuple(f"_ {row.state} {row.wording * varies}" for row in rows)
        if texts not in fitted:
            vectoriser = TfidfVectorizer(
                token_pattern=_TOKEN, ngram_range=(1, 2), min_df=min(2, len(texts)), sublinear_tf=True
            )
            fitted = {texts: (vectoriser, vectoriser.fit_transform(texts))}
        vectoriser, features = fitted[texts]
        labels, folds = np.array([row.label for row in rows]), np.array([row.fold for row in rows])
        answered = 0
        for fold in group_by(asked, lambda each: find_fold(each.record) if each.is_cross_validated else None):
            is_training = (folds != find_fold(fold[0].record)) | (not fold[0].is_cross_validated)
            if answered >= MAX_CROSS_VALIDATED or not is_training.any():
                continue
            answered += len(fold) * fold[0].is_cross_validated
            unseen = vectoriser.transform(
                f"_ {as_text(each.state)} {as_text(each.question.instructions) * varies}" for each in fold
            )
            for each, scores in zip(
                fold, _score(features[is_training], labels[is_training], unseen), strict=True
            ):
                if known := [name for name in each.question.outcomes if name in scores]:
                    each.words_is_right = max(known, key=scores.__getitem__) == each.gold_name
