"""Fitting a words tier, and choosing how sure it must be to answer each question.

Shapes: N rows, K outcomes, F hashed features, R the outcomes of all the tier's questions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np
import torch

from branchwise.artifacts.checkpoint import TRAINED_STATES, WORDS, Checkpoint
from branchwise.artifacts.folds import WORDS_OUT_OF_FOLD, OutOfFold
from branchwise.artifacts.weights import save_hashes
from branchwise.contract.json import as_text
from branchwise.contract.records import Record, SourcedRecords
from branchwise.decision.questions import KnownQuestions
from branchwise.decision.words import Words, are_familiar, measure_tops
from branchwise.formats.manifest import Calibration, WordsQuestion, WordsTier
from branchwise.lifecycle.predictor import LocalPredictor, read_record
from branchwise.lifecycle.records import read_out_of_fold
from branchwise.lifecycle.words import locate_in_words, read_predictions
from branchwise.loading.resolve import ResolvedModel
from branchwise.loading.words import dump_words
from branchwise.model.family import get_traits
from branchwise.model.linear import LinearChange, ReadStates
from branchwise.model.prose import read_prose
from branchwise.model.words import FeatureGroup, WordWeights, count_affordable
from branchwise.quality.blending import fit_words
from branchwise.quality.members import HashedStates, MemberFit, Rows
from branchwise.quality.predictions import Prediction
from branchwise.quality.regression import Folds, QuestionLabels
from branchwise.quality.vocabulary import Vocabulary
from branchwise.storage import checksums
from branchwise.storage.home import link_tree
from branchwise_pipelines.optimize.probes import OffTopicProbes, draw_probes

MIN_ROWS = 100
# The fit holds about 30 bytes for each character.
MAX_CHARACTERS = 30_000_000
# Each of the two limits on familiarity sends on this share of states like the training rows.
UNFAMILIAR_SHARE = 0.05
# More than the usual 1.64, since a few lost answers are far from normally distributed.
STANDARD_ERRORS = 2
# An answer with fewer held-out rows weighs as if it had so many, since one row says little of its recall.
MIN_ROWS_OF_ANSWER = 25
NEVER = 2.0


@dataclass(frozen=True)
class FittedWords:
    """A words tier that has no thresholds yet, and what a checkpoint must know of its training."""

    words: Words
    out_of_fold: OutOfFold
    trained: set[int]
    probes: OffTopicProbes

    @classmethod
    def fit(cls, model: ResolvedModel, records: SourcedRecords) -> Self | None:
        """Fits every fixed question that has enough rows, and one for each answer. None if there is none."""
        spec = model.manifest.spec
        read = _select(model, records)
        labelled = _collect_labels(model, read)
        if not labelled:
            return None
        texts, columns = read_prose([record.state for record in read], spec.columns)
        width = sum(len(labels.outcomes) for labels, _ in labelled.values())
        states = ReadStates(torch.zeros(len(read), 0), texts, columns)
        hashed = HashedStates(states, 0, count_affordable(width))
        topics = model.manifest.topics
        has_encoder = get_traits(spec).embeds_states or (topics and topics.has_encoder)
        encode = LocalPredictor().state_encoder(model) if has_encoder else None
        vocabulary = Vocabulary(texts, hashed.get_matrix(FeatureGroup.WORDS), encode)
        is_familiar, shares_N, counts_N = vocabulary.find_familiar()
        settings = WordsTier(
            questions=[
                WordsQuestion(index=index, outcomes=len(labels.outcomes), threshold=NEVER)
                for index, (labels, _) in labelled.items()
            ],
            # So that rounding never puts a state with only familiar words under it.
            min_familiar_share=0.9999 * float(np.quantile(shares_N, UNFAMILIAR_SHARE)),
            min_familiar_count=float(np.quantile(counts_N, UNFAMILIAR_SHARE)),
        )
        is_familiar_N = are_familiar(settings, shares_N, counts_N)

        cross_validated = read_out_of_fold(model)
        changes = []
        answers = []
        for labels, askers in labelled.values():
            folds = Folds(labels)
            rows = Rows(hashed, np.array([row for row, _ in askers]), folds.is_training_N)
            fit = MemberFit(rows, folds, torch.zeros(len(askers), len(labels.outcomes)), "new")
            blended = fit_words(fit, vocabulary.fit_meanings(fit))
            changes.append(blended.change)
            held_out = dict(zip(blended.held_out_rows, blended.held_out_logits, strict=True))
            for number, (row, name) in enumerate(askers):
                record, asked = read[row], read[row].questions[name]
                if cross_validated.find(record, asked):
                    logits = torch.full((len(asked.outcomes),), torch.nan)
                    if number in held_out and is_familiar_N[row]:
                        logits = held_out[number][list(map(labels.outcomes.index, asked.outcomes))]
                    answers.append(Prediction("", record, name, logits, record.split_hash()))

        biases_R = torch.cat([change.bias_K for change in changes]).numpy()
        words = Words(settings, _join_weights(changes), biases_R, is_familiar, spec.columns)
        drawn = draw_probes(list(map(len, texts)), spec.limits.path_tokens)
        probes = OffTopicProbes.measure(words, model.guard, encode, drawn)
        return cls(words, OutOfFold.collect(answers), {record.state_hash() for record in read}, probes)

    def write(self, folder: Path) -> None:
        (folder / WORDS).write_bytes(dump_words(self.words))
        if self.out_of_fold:
            self.out_of_fold.write(folder, WORDS_OUT_OF_FOLD)

    def attach(self, model: ResolvedModel, folder: Path) -> ResolvedModel:
        """Returns the model with these words, in a new folder that shares its files."""
        assert model.checkpoint
        checksums.checked(model.checkpoint.folder, model.uri)
        link_tree(model.checkpoint.folder, folder)
        for name in (checksums.FILE, TRAINED_STATES, WORDS, WORDS_OUT_OF_FOLD):
            (folder / name).unlink(missing_ok=True)
        save_hashes(model.trained_states() | self.trained, folder / TRAINED_STATES)
        self.write(folder)
        checkpoint = Checkpoint(folder)
        checkpoint.match_modes()
        return replace(model.with_manifest(words=self.words.settings), checkpoint=checkpoint)


def _select(model: ResolvedModel, records: SourcedRecords) -> list[Record]:
    """Returns the records as the model reads them, as far as the budget."""
    if any(record.conversation for _, record in records):  # the words cannot tell which turn is the last
        return []
    read = [read_record(model.manifest.spec, record) for _, record in records]
    totals = accumulate(len(as_text(record.state)) for record in read)
    return [record for record, total in zip(read, totals, strict=True) if total <= MAX_CHARACTERS]


def _collect_labels(
    model: ResolvedModel, records: Sequence[Record]
) -> dict[int, tuple[QuestionLabels, list[tuple[int, str]]]]:
    """Returns by each question's index in the spec its labels, and the row and the id of each."""
    trained = model.manifest.spec.questions or []
    fixed = [index for index, known in enumerate(trained) if not (known.varies or known.superseded)]
    if not fixed:
        return {}
    labelled: dict[int, tuple[QuestionLabels, list[tuple[int, str]]]] = {
        index: (QuestionLabels(trained[index].question.outcomes), []) for index in fixed
    }
    every = [
        WordsQuestion(index=index, outcomes=len(labelled[index][0].outcomes), threshold=0) for index in fixed
    ]
    tier = WordsTier(questions=every, min_familiar_share=0, min_familiar_count=0)
    known = KnownQuestions(model.manifest.model_copy(update={"words": tier}))
    for row, record in enumerate(records):
        for name, asked in record.questions.items():
            if asked.is_labelled and (in_words := known.standing(asked).in_words):
                labels, askers = labelled[fixed[in_words.question]]
                if set(asked.outcomes) == set(labels.outcomes):
                    labels.append(asked, record)
                    askers.append((row, name))
    return {
        index: (labels, askers)
        for index, (labels, askers) in labelled.items()
        if len(askers) >= MIN_ROWS and np.any(labels.right, 0).all()
    }


def _join_weights(changes: Sequence[LinearChange]) -> WordWeights:
    """Puts the questions' weights side by side, rounded as they are stored."""
    hashes_F, indices = torch.cat([change.hashes_F for change in changes]).unique(return_inverse=True)
    parts = [
        torch.zeros(len(hashes_F), len(change.bias_K)).index_add(0, own, change.weights_FK)
        for change, own in zip(changes, indices.split([len(each.hashes_F) for each in changes]), strict=True)
    ]
    return WordWeights(hashes_F.numpy(), torch.cat(parts, 1).half().float().numpy())


def _bound_loss(lost_N: np.ndarray, expected_N: np.ndarray) -> np.ndarray:
    """Returns an upper bound on the answers lost in the first row, the first two, and so on.

    It is from the labels or from the backbone's probabilities, which vary far less. Each variance starts
    above 0, since rows on which both models agree show no spread at all.
    """
    bounds = (
        each.cumsum() + STANDARD_ERRORS * np.sqrt(np.square(each).cumsum() + variance)
        for each, variance in ((lost_N, 4), (expected_N, 0.25))
    )
    return np.asarray(np.minimum(*bounds))


def estimate_loss(
    parent: Sequence[Prediction], others: Sequence[Prediction], temperatures: Calibration
) -> float:
    """Returns the accuracy that other answers lose. A few hundred labels alone would often hide that."""
    pairs = list(zip(parent, others, strict=False))
    lost_N = np.array([(own.answer == own.gold) - (other.answer == own.gold) for own, other in pairs], float)
    expected_N = np.zeros(len(pairs))
    for row, (own, other) in enumerate(pairs):
        if own.answer != other.answer:
            p_K = np.exp(own.log_probabilities(temperatures))
            expected_N[row] = p_K[own.answer] - p_K[other.answer]
    bound = _bound_loss(lost_N, expected_N)[-1]
    return float(max(0, lost_N.sum(), min(expected_N.sum(), bound)) / len(pairs))


class WordsTrial:
    """The words' answers beside a backbone's, from which to set their thresholds."""

    def __init__(self, model: ResolvedModel, predictions: Sequence[Prediction]) -> None:
        """`model` has the words, and the backbone's calibration."""
        assert model.manifest.words
        self._words = model.manifest.words
        logits_NR, is_familiar_N = read_predictions(model, predictions)
        located = list(locate_in_words(model, predictions))
        self._by_question = []
        start = 0
        for number, question in enumerate(self._words.questions):
            asked = {row: found for row, found in enumerate(located) if found and found.question == number}
            backbone_NK = np.zeros((len(asked), question.outcomes))
            gold_N = np.zeros(len(asked), int)
            for line, (row, found) in enumerate(asked.items()):
                positions = np.array(found.columns) - start
                backbone_NK[line, positions] = np.exp(
                    predictions[row].log_probabilities(model.manifest.temperatures)
                )
                gold_N[line] = positions[predictions[row].gold]
            logits_NK = logits_NR[list(asked), start : start + question.outcomes]
            self._by_question.append((logits_NK, is_familiar_N[list(asked)], backbone_NK, gold_N))
            start += question.outcomes

    def set_thresholds(self, loss: float, probes: OffTopicProbes) -> WordsTier | None:
        """Returns the tier that costs each question at most so much. None if one would always go on."""
        thresholds = [choose_threshold(*arrays, loss) for arrays in self._by_question]
        floor = probes.find_floor(thresholds)
        questions = [
            question.model_copy(update={"threshold": max(floor, threshold)})
            for question, threshold in zip(self._words.questions, thresholds, strict=True)
        ]
        return self._words.model_copy(update={"questions": questions}) if max(thresholds) < NEVER else None


def choose_threshold(
    logits_NK: np.ndarray, is_familiar_N: np.ndarray, backbone_NK: np.ndarray, gold_N: np.ndarray, loss: float
) -> float:
    """Returns the lowest threshold at which the words cost one question at most that much accuracy.

    The loss on the rows must be within it, and so must the bound on the loss in new traffic. A rare answer
    could lose its recall within any loss of accuracy, so the mean recall may fall by only twice as much.
    """
    if not is_familiar_N.any():
        return NEVER
    tops_N = measure_tops(logits_NK, np.array([logits_NK.shape[1]]))[:, 0]
    order = np.flatnonzero(is_familiar_N)
    order = order[np.argsort(-tops_N[order], kind="stable")]
    answers_N, rows = logits_NK.argmax(1), np.arange(len(gold_N))
    lost_N = (backbone_NK.argmax(1) == gold_N) - (answers_N == gold_N).astype(float)
    expected_N = backbone_NK.max(1) - backbone_NK[rows, answers_N]
    counts = np.bincount(gold_N)
    recall_N = lost_N / np.maximum(counts, MIN_ROWS_OF_ANSWER)[gold_N] / np.count_nonzero(counts)
    is_within = (lost_N[order].cumsum() / len(rows) <= loss) & (recall_N[order].cumsum() <= 2 * loss)
    # It stops at the first bound that fails. Among all the later ones, some would hold by luck.
    is_within &= np.maximum.accumulate(_bound_loss(lost_N[order], expected_N[order])) / len(rows) <= loss
    tops = np.append(tops_N[order], 0).astype(float)
    last = np.flatnonzero(is_within & (tops[:-1] > tops[1:]))[-1:]
    if not len(last):
        return NEVER
    return 0.0 if last[0] == len(order) - 1 else float(tops[last[0] : last[0] + 2].mean())
