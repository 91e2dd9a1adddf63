"""Getting a teacher's answers: from the store where it has them, and else by asking."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from branchwise.cluster import session
from branchwise.contract.answers import Response, get_probabilities
from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.errors import InputError
from branchwise.formats.manifest import UNCALIBRATED, Calibration
from branchwise.formats.teacher_answers import AnswerStore, TeacherAnswer, make_answer_key
from branchwise.quality import calibration, truth
from branchwise.quality.predictions import Prediction
from branchwise.remote.quoting import hide_key
from branchwise.remote.replies import adds_up
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.answerer import Answerer, StoredAnswer, make_request, read_warnings
from branchwise_pipelines.teacher.endpoint import EndpointTeacher
from branchwise_pipelines.teacher.model import ModelTeacher

_MIN_PROBABILITY = 1e-12
_NOT_ASKED_AGAIN = "It gave no answer in an earlier run, and could not be asked again in this one."

logger = logging.getLogger(__name__)


class Taught(NamedTuple):
    """An answer, and the name of whoever gave it."""

    teacher: str
    logits: np.ndarray
    """In the sorted order of the question's outcomes."""


class WarnedAnswer(NamedTuple):
    """An answer that trains nothing, because of these warnings."""

    warnings: list[str]


Answers = dict[str, Taught | WarnedAnswer | str]
"""By `make_answer_key`: the answer, or why the teacher gave none."""


def make_answerer(settings: Teacher) -> Answerer:
    return EndpointTeacher(settings) if settings.url else ModelTeacher(settings)


def _read(answer: TeacherAnswer, settings: Teacher) -> Taught | WarnedAnswer | str:
    if not answer.probabilities:
        return _NOT_ASKED_AGAIN
    if warnings := [kind for kind in answer.warnings or () if kind not in settings.ignore_warnings]:
        return WarnedAnswer(warnings)
    chances = np.array(answer.probabilities)
    # What rounding took is shared evenly. Scaling would make 0.4 beside 200 rounded zeros a certainty.
    chances += max(0, 1 - chances.sum()) / len(chances)
    author = hide_key(answer.teacher) if settings.url and answer.warnings is None else answer.teacher
    return Taught(author, np.log(np.maximum(chances / chances.sum(), _MIN_PROBABILITY)))


def _load(store: AnswerStore, wanted: Iterable[str]) -> dict[str, TeacherAnswer]:
    """Returns the latest answer under each key, unless its probabilities are not whole."""
    keys = set(wanted)
    in_order = sorted((each for each in store.answers() if each.key in keys), key=lambda answer: answer.time)
    latest = {answer.key: answer for answer in in_order}
    broken = [key for key, each in latest.items() if each.probabilities and not adds_up(each.probabilities)]
    if broken:
        logger.warning(
            "Warning: the probabilities of %s stored answers do not add up to 1, so those are asked again.",
            f"{len(broken):,}",
        )
    for key in broken:
        del latest[key]
    return latest


def _make_requests(questions: Iterable[tuple[Record, str]]) -> list[Request]:
    by_record = (list(group) for _, group in groupby(questions, lambda question: id(question[0])))
    return [make_request(group[0][0], (name for _, name in group)) for group in by_record]


def _count_spare_calls(settings: Teacher, needed: int) -> int:
    cap = settings.most_calls
    if cap is not None and needed > cap:
        raise InputError(
            f"The teacher would get {needed:,} calls, and teacher.most_calls is {cap:,}. Raise that, or "
            "keep fewer rows with a source's `sample`."
        )
    return sys.maxsize if cap is None else cap - needed


def ask(teacher: Answerer, records: Iterable[Record]) -> Answers:
    """Returns what the teacher says to each of the records' questions."""
    settings = teacher.settings
    wanted: dict[str, tuple[Record, str]] = {}
    for record in records:
        for name, question in record.questions.items():
            wanted.setdefault(make_answer_key(record.state, question), (record, name))
    store = AnswerStore.open(teacher.key)
    known = _load(store, wanted)

    def request_unknown() -> list[Request]:
        return _make_requests(question for key, question in wanted.items() if key not in known)

    requests = request_unknown()
    spare = _count_spare_calls(settings, len(requests))
    stored = [StoredAnswer(*wanted[key], answer) for key, answer in known.items() if answer.probabilities]
    if stored and (outdated := teacher.find_outdated(stored, spare)):
        known = {key: answer for key, answer in known.items() if key not in outdated}
        requests = request_unknown()
        spare = _count_spare_calls(settings, len(requests))
    # Rows that failed before are asked again, but are no reason to stop if the teacher has gone.
    if requests or teacher.is_reachable:
        failed = (wanted[key] for key in wanted if key in known and not known[key].probabilities)
        requests += _make_requests(failed)[:spare]

    num_stored = sum(bool(answer.probabilities) for answer in known.values())
    earlier = f" It has already answered {num_stored:,} of the questions." if num_stored else ""
    logger.info("The teacher, %s, gets %s calls.%s", teacher.name, f"{len(requests):,}", earlier)
    if teacher.may_flag_states and (unsure := sum(answer.warnings is None for answer in known.values())):
        logger.warning(
            "Warning: %s stored answers do not record whether the teacher flagged their states. To ask them "
            "again, remove %s.",
            f"{unsure:,}",
            store.folder,
        )
    answers = {key: _read(answer, settings) for key, answer in known.items()}
    if requests:
        answers.update(_call(teacher, requests, store))
    return answers


def _call(
    teacher: Answerer, requests: Sequence[Request], store: AnswerStore
) -> Iterator[tuple[str, Taught | WarnedAnswer | str]]:
    every = session.progress_interval()
    with tqdm(desc="Asked", total=len(requests), unit=" calls", mininterval=every) as bar:
        for replies in teacher.replies(requests):
            arrived = [
                (_make_answer(teacher, requests[number], name, reply), reply)
                for number, reply in replies.items()
                for name in requests[number].questions
            ]
            store.add([answer for answer, _ in arrived])
            for answer, reply in arrived:
                yield answer.key, reply if isinstance(reply, str) else _read(answer, teacher.settings)
            bar.update(len(replies))


def _make_answer(teacher: Answerer, request: Request, name: str, reply: Response | str) -> TeacherAnswer:
    """A failure is stored without its cause, which may quote the state."""
    question = request.questions[name]
    key = make_answer_key(request.state, question)
    if isinstance(reply, str):
        return TeacherAnswer(key=key, teacher=teacher.name, probabilities=[], warnings=[], time=time.time())
    chances = get_probabilities(reply.answers[name])
    return TeacherAnswer(
        key=key,
        teacher=teacher.name_author(reply),
        probabilities=[chances[outcome] for outcome in sorted(question.outcomes)],
        warnings=read_warnings(reply, name, teacher.out_of_scope),
        time=time.time(),
    )


def read_logits(answer: Taught, outcomes: list[str]) -> np.ndarray:
    """Returns the logits in the order of `outcomes`."""
    return np.asarray(answer.logits[np.argsort(np.argsort(outcomes))])


def fit_teacher(labelled: Iterable[Record], answers: Answers) -> Calibration:
    """Fits temperatures for a teacher that has none, to its answers on records with real labels."""
    predictions = []
    for record in labelled:
        for name, question in record.questions.items():
            answer = answers[make_answer_key(record.state, question)]
            if isinstance(answer, Taught):
                logits = torch.from_numpy(read_logits(answer, question.outcomes))
                predictions.append(Prediction("", record, name, logits, record.split_hash()))
    if len(predictions) < truth.MIN_REAL_LABELS:
        logger.warning(
            "Warning: the teacher is not calibrated, so its probabilities are taken as they are. With %d "
            "real labels outside the test and validation splits, they would be calibrated on those.",
            truth.MIN_REAL_LABELS,
        )
        return UNCALIBRATED
    fitted = calibration.fit(predictions)
    logger.info(
        "The teacher is right on %.1f%% of %d real labels, which give it a temperature of %.2f.",
        100 * truth.share_right(predictions),
        len(predictions),
        fitted.temperature,
    )
    return fitted
