"""Decisions and outcomes, made by hand."""

import tempfile
from datetime import UTC, datetime

from pydantic import TypeAdapter

from branchwise.contract.hashing import content_hash
from branchwise.contract.redaction import Redactor
from branchwise.contract.requests import Question
from branchwise.formats.decision_log import Decision, DecisionLog, Outcome, dump_line, new_request_id
from branchwise_pipelines.decision_log.join import LogReader
from branchwise_pipelines.decision_log.outcomes import OutcomeCounts
from toy_task import QUESTIONS

START = datetime(2025, 3, 1, tzinfo=UTC).timestamp()


def answered(question, probabilities, action, propensities=None, **more):
    return {
        "question": question,
        "content_hash": content_hash(TypeAdapter(Question).validate_python(question)),
        "probabilities": probabilities,
        "action": action,
        "acted_on": action,
        "propensities": propensities or {action: 1},
        "warnings": [],
    } | more


def decision(state="a state", seconds=0, model="models:/boxes/1", **answers):
    return Decision(
        request_id=new_request_id(START + seconds),
        time=datetime.fromtimestamp(START + seconds, UTC),
        model=model,
        state=state,
        answers=answers or {"colour": answered(QUESTIONS["colour"], [0.7, 0.2, 0.1], "red")},
    )


def outcome(of, question="colour", **said):
    return Outcome(request_id=of.request_id, question=question, **said).received(Redactor({}))


def write_log(place, decisions, *batches_of_outcomes):
    log = DecisionLog.create(str(place), {})
    for start in range(0, len(decisions), 100):
        log.append("decisions", map(dump_line, decisions[start : start + 100]))
    for outcomes in batches_of_outcomes:
        log.append("outcomes", map(dump_line, outcomes))
    return log


def match(decisions, outcomes):
    """Returns the cases and the counts of a log that holds these."""
    with tempfile.TemporaryDirectory() as folder:
        counts = OutcomeCounts()
        return list(LogReader(write_log(folder, decisions, outcomes)).join(counts)), counts
