"""A teacher's stored answers still open. Version 1 is in taught-1, which test_model_archives.py reads."""

import tarfile

import numpy as np
import pytest

from archives import ARCHIVES
from branchwise.formats.teacher_answers import make_answer_key
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.asking import WarnedAnswer, ask, make_answerer
from mock_teacher import records


def test_an_answer_a_guess_and_a_refusal_are_still_told_apart(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / "teacher-2.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path))
    rows = records(3)
    answers = ask(make_answerer(Teacher(url=(tmp_path / "url").read_text(), most_calls=0)), rows)
    taught, guess, refusal = (answers[make_answer_key(row.state, row.questions["q"])] for row in rows)
    assert np.exp(taught.logits) == pytest.approx([0.3, 0.7])
    assert guess == WarnedAnswer(["length"])
    assert "no answer in an earlier run" in refusal
