"""Dividing a request between a student and its teacher, and auditing the student at random.

The teacher gets what the caller sent, and its refusals are the caller's. The student never fails a request.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from branchwise.contract.answers import EscalationReason, Wire, find_top
from branchwise.contract.hashing import content_hash
from branchwise.contract.remembering import remembering
from branchwise.contract.requests import Question
from branchwise.formats.decision_log import Teaching
from branchwise.formats.takeover import LearnedQuestion, Takeover
from branchwise.quality.martingale import USUAL_SHARE, Audit
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.messages import Answered
from branchwise_serve.observability.metrics import Monitor

MAX_INLINE_BYTES = 2**18

Questions = Mapping[str, Question]
AskStudent = Callable[[Questions], Awaitable[Answered]]
"""Returns its answers for every state, with `x_escalated` on those that it leaves."""
AskTeacher = Callable[[Questions, Sequence[int]], Awaitable[Sequence[Wire]]]
"""Takes the states by their indices in the request."""

_hash = remembering(content_hash)


class TaughtAnswer(dict[str, Any]):
    """A teacher's answer, with what only the decision log is told of it."""

    teaching: Teaching


class Takeovers:
    """Sends each question to a student or to its teacher, and keeps this ingress's audits."""

    def __init__(self, get_breaches: Callable[[], Mapping[str, int]], monitor: Monitor) -> None:
        """`get_breaches` returns each question's count, as the controller has it from the log."""
        self._get_breaches = get_breaches
        self._monitor = monitor
        self._audits: dict[tuple[str, int, float | None], Audit] = defaultdict(Audit)
        self._broken: set[tuple[str, int]] = set()
        """The promises that this ingress's audits have found broken, before the log shows it."""

    def _find_audit(self, learned: LearnedQuestion) -> Audit:
        return self._audits[learned.key, learned.breaches, learned.may_differ]

    def _is_withdrawn(self, learned: LearnedQuestion) -> bool:
        is_known = self._get_breaches().get(learned.key, 0) > learned.breaches
        return is_known or (learned.key, learned.breaches) in self._broken

    async def answer(
        self,
        name: str,
        takeover: Takeover,
        questions: Questions,
        num_states: int,
        size: int,
        ask_student: AskStudent,
        ask_teacher: AskTeacher,
        is_mirror: bool,
    ) -> Answered:
        """`name` is the student's, and `size` the request's bytes.

        No caller gets a mirror's answers, so a mirror is neither audited nor counted.
        """
        taken = takeover.taken

        def find_learned() -> dict[str, LearnedQuestion]:
            return {id: one for id, question in questions.items() if (one := taken.get(_hash(question)))}

        learned: dict[str, LearnedQuestion] = {}
        if taken:
            learned = find_learned() if size <= MAX_INLINE_BYTES else await asyncio.to_thread(find_learned)
        active = {id: one for id, one in learned.items() if not self._is_withdrawn(one)}
        by_student = None
        with suppress(Refusal):
            by_student = await ask_student({id: questions[id] for id in active}) if active else None
        shares = (
            self._find_audit(one).choose_share(takeover.get_audit_limit(one.may_differ))
            for one in active.values()
        )
        share = 0 if is_mirror else max(shares, default=USUAL_SHARE)

        responses = by_student.responses if by_student else [{"answers": {}} for _ in range(num_states)]
        left: dict[tuple[tuple[str, EscalationReason], ...], list[int]] = defaultdict(list)
        for row, response in enumerate(responses):
            is_audit = random.random() < share
            reasons: list[tuple[str, EscalationReason]] = []
            for id in questions:
                if id not in active:
                    reasons.append((id, "withdrawn" if id in learned else "untrained"))
                elif is_audit:
                    reasons.append((id, "audit"))
                elif not by_student:
                    reasons.append((id, "unavailable"))
                elif reason := response["answers"][id].get("x_escalated"):
                    reasons.append((id, reason))
            if reasons:
                left[tuple(reasons)].append(row)
        if by_student and not left:
            return by_student

        async def refer(reasons: dict[str, EscalationReason], rows: Sequence[int]) -> None:
            def count(outcome: str) -> None:
                for reason in () if is_mirror else reasons.values():
                    self._monitor.escalations.labels(name, reason, outcome).inc(len(rows))

            try:
                replies = await ask_teacher({id: questions[id] for id in reasons}, rows)
            except Refusal as refusal:
                count(refusal.reason)
                answers = [responses[row]["answers"].get(id) for row in rows for id in reasons]
                if all(answer and "x_escalated" not in answer for answer in answers):
                    self._monitor.log("audit_failed", model=name, cause=refusal.cause or refusal.reason)
                    return
                raise
            count("answered")
            for row, reply in zip(rows, replies, strict=True):
                answers = responses[row]["answers"]
                for id, reason in reasons.items():
                    answers[id] = self._take(reply, id, reason, answers.get(id), learned.get(id), takeover)
                responses[row] = reply | {"model": name, "answers": {id: answers[id] for id in questions}}

        started = time.monotonic()
        if len(left) == 1:  # `gather` would cost a task
            await refer(*next((dict(reasons), rows) for reasons, rows in left.items()))
        else:
            await asyncio.gather(*(refer(dict(reasons), rows) for reasons, rows in left.items()))
        seconds = {**(by_student.seconds if by_student else {}), "escalate": time.monotonic() - started}
        return Answered(responses, seconds, by_student.work if by_student else None)

    def _take(
        self,
        reply: Wire,
        id: str,
        reason: EscalationReason,
        by_student: Wire | None,
        learned: LearnedQuestion | None,
        takeover: Takeover,
    ) -> TaughtAnswer:
        """Returns the teacher's answer. In an audit, it counts whether the student's would have differed."""
        theirs = reply["answers"][id]
        answer = TaughtAnswer(theirs, x_model=theirs.get("x_model", reply["model"]), x_escalated=reason)
        differs = (
            reason == "audit"
            and by_student is not None
            and "x_escalated" not in by_student
            and find_top(by_student)[0] != find_top(theirs)[0]
        )
        answer.teaching = Teaching(
            reason=reason,
            has_action="x_action" in theirs,
            breaches=learned.breaches if learned else 0,
            differs=differs,
            may_differ=learned.may_differ if learned else None,
        )
        if learned and reason == "audit":
            audit = self._find_audit(learned)
            audit.add(differs)
            if differs and audit.is_broken(takeover.get_audit_limit(learned.may_differ), takeover.confidence):
                self._broken.add((learned.key, learned.breaches))
        return answer
