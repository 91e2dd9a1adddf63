"""A student in a canary's trial, where each request is answered once more for the comparison."""

import asyncio

import pytest

from branchwise import Request
from branchwise.contract.hashing import content_hash
from branchwise.formats.takeover import LearnedQuestion, Takeover
from branchwise_serve.ingress.takeover import Takeovers
from branchwise_serve.messages import Answered
from branchwise_serve.observability.metrics import Monitor
from toy_task import QUESTIONS
from written import response

ASKED = Request(state="", questions={name: QUESTIONS[name] for name in ("round", "colour")}).questions
NUM_STATES = 1000


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_mirror_counts_as_no_escalation_and_breaks_no_promise(tmp_path, is_mirror):
    monitor = Monitor(tmp_path / "log")
    takeovers = Takeovers(dict, monitor)
    learned = LearnedQuestion(id="round", key=content_hash(ASKED["round"]), min_lead=0.1)

    async def ask_student(questions):
        return Answered([response(questions, [0.9, 0.1]) for _ in range(NUM_STATES)], {}, None)

    async def ask_teacher(questions, rows):
        return [response(questions, [0.1, 0.9] * ("round" in questions) + [0.8, 0.1, 0.1]) for _ in rows]

    def answer(is_mirror):
        asking = takeovers.answer(
            "student",
            Takeover(questions=[learned]),
            ASKED,
            NUM_STATES,
            1,
            ask_student,
            ask_teacher,
            is_mirror,
        )
        return asyncio.run(asking).responses

    answer(is_mirror)
    labels = {"model": "student", "reason": "untrained", "outcome": "answered"}
    counted = monitor.registry.get_sample_value("branchwise_escalations_total", labels)
    assert counted == (None if is_mirror else NUM_STATES)
    reasons = {each["answers"]["round"].get("x_escalated") for each in answer(is_mirror=False)}
    assert reasons == ({None, "audit"} if is_mirror else {"withdrawn"})
