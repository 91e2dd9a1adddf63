"""A teacher's stored answers, so that it is never asked anything twice. They hold no state's text."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel

from branchwise.contract.hashing import content_key
from branchwise.contract.requests import Question
from branchwise.errors import error_prefix
from branchwise.formats.lines import GZIPPED_SUFFIX, list_gzipped, read_gzipped, write_gzipped
from branchwise.formats.versioned import StoredFormat
from branchwise.storage.location import Location, storage

ANSWERS_FORMAT = StoredFormat("the teacher's answer", [lambda old: old | {"warnings": None, "time": 0}])


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def make_answer_key(state: Any, question: Question) -> str:
    """Returns what an answer is stored under. It must never change."""
    return _digest(json.dumps([state, content_key(question)]))


class TeacherAnswer(BaseModel):
    """A teacher's answer to one question about one state."""

    format_version: int = ANSWERS_FORMAT.version
    key: str
    teacher: str
    probabilities: list[float]
    """In the sorted order of the question's outcomes. Empty where the teacher gave no answer."""
    warnings: list[str] | None
    """The types of the warnings that make it a guess. None in version 1, which did not record them."""
    time: float
    """When it was stored, in Unix seconds. Of several answers under one key, the latest holds."""


@dataclass(frozen=True)
class AnswerStore:
    """One teacher's folder. Files are only ever added whole, so several runs can share it."""

    folder: Location

    @classmethod
    def open(cls, teacher_key: str) -> Self:
        return cls(storage() / "teachers" / _digest(teacher_key)[:16])

    def add(self, answers: Sequence[TeacherAnswer]) -> None:
        if answers:
            lines = (answer.model_dump_json().encode() for answer in answers)
            write_gzipped(self.folder / f"{uuid.uuid4().hex}{GZIPPED_SUFFIX}", lines)

    def answers(self) -> Iterator[TeacherAnswer]:
        for file in list_gzipped(self.folder):
            lines = read_gzipped(file, "Remove it, to ask those again.")
            with error_prefix(str(file)):
                yield from [ANSWERS_FORMAT.loads(TeacherAnswer, line) for line in lines]
