"""Getting a teacher's answers: from the store where it has them, and else by asking."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from branchwise.cluster import session
from branchwise.contract.answers import probabilities_of
from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.errors import InputError
from branchwise.formats.manifest import UNCALIBRATED, Calibration
from branchwise.formats.teacher_answers import AnswerStore, TeacherAnswer, key_of
from branchwise.quality import calibration, truth
from branchwise.quality.predictions import Prediction
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.answerer import Answerer
from branchwise_pipelines.teacher.endpoint import EndpointTeacher
from branchwise_pipelines.teacher.model import ModelTeacher

_LEAST_PROBABILITY = 1e-12

logger = logging.getLogger(__name__)


class Taught(NamedTuple):
    """An answer, and the name of whoever gave it."""

    teacher: str
    logits: np.ndarray
    """In the sorted order of the question's outcomes."""


Answers = dict[str, Taught | str]
"""By `key_of`: the answer, or why the teacher refused."""


def answerer_for(settings: Teacher) -> Answerer:
    return EndpointTeacher(settings) if settings.url else ModelTeacher(settings)


def _taught(answer: TeacherAnswer) -> Taught:
    return Taught(answer.teacher, np.log(np.maximum(answer.probabilities, _LEAST_PROBABILITY)))


def ask(teacher: Answerer, records: Iterable[Record]) -> Answers:
    """Returns an answer to each of the records' questions. Only states and questions reach the teacher."""
    store = AnswerStore.of(teacher.key)
    answers: Answers = {answer.key: _taught(answer) for answer in store.answers()}
    requests = []
    wanted: set[str] = set()
    for record in records:
        new = {}
        for name, question in record.questions.items():
            key = key_of(record.state, question)
            if key not in answers and key not in wanted:
                new[name] = question.model_dump(include={"type", "instructions", "criteria"})
            wanted.add(key)
        if new:
            requests.append(Request.model_validate({"state": record.state, "questions": new}))
    _announce(teacher, len(requests), len(wanted & answers.keys()))
    if not requests:
        return answers

    with tqdm(
        desc="Asked", total=len(requests), unit=" calls", mininterval=session.progress_interval()
    ) as bar:
        for replies in teacher.replies(requests):
            arrived = []
            for number, reply in replies.items():
                for name, asked in requests[number].questions.items():
                    key = key_of(requests[number].state, asked)
                    if isinstance(reply, str):
                        answers[key] = reply
                        continue
                    chances = probabilities_of(reply.answers[name])
                    in_order = [chances.get(outcome, 0.0) for outcome in sorted(asked.outcomes)]
                    arrived.append(
                        TeacherAnswer(key=key, teacher=teacher.author_of(reply), probabilities=in_order)
                    )
            store.add(arrived)
            answers |= {answer.key: _taught(answer) for answer in arrived}
            bar.update(len(replies))
    return answers


def _announce(teacher: Answerer, calls: int, known: int) -> None:
    most = teacher.settings.most_calls
    if most is not None and calls > most:
        raise InputError(
            f"The teacher would get {calls:,} calls, and teacher.most_calls is {most:,}. Raise that, or keep "
            "fewer rows with a source's `sample`."
        )
    earlier = f" It has already answered {known:,} of the questions." if known else ""
    logger.info("The teacher, %s, gets %s calls.%s", teacher.name, f"{calls:,}", earlier)


def logits_in(answer: Taught, outcomes: list[str]) -> np.ndarray:
    """Returns the logits in the order of `outcomes`."""
    return np.asarray(answer.logits[np.argsort(np.argsort(outcomes))])


def calibration_on(labelled: Iterable[Record], answers: Answers) -> Calibration:
    """Fits temperatures for a teacher that has none, to its answers on records with real labels."""
    predictions = []
    for record in labelled:
        for name, question in record.questions.items():
            answer = answers[key_of(record.state, question)]
            if isinstance(answer, Taught):
                logits = torch.from_numpy(logits_in(answer, question.outcomes))
                predictions.append(Prediction("", record, name, logits, record.split_hash()))
    if len(predictions) < truth.ENOUGH_REAL:
        logger.warning(
            "Warning: the teacher is not calibrated, so its probabilities are taken as they are. With %d "
            "real labels outside the test and validation splits, they would be calibrated on those.",
            truth.ENOUGH_REAL,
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
