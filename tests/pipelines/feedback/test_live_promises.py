"""Promises against simulated traffic, in the report and at the endpoint."""

import asyncio
import json
import math
from datetime import UTC, datetime

import numpy as np
import pytest

from answers import save_encoder_checkpoint
from branchwise.contract.costs import ActionPolicy
from branchwise.contract.promises import Promise
from branchwise.formats.decision_log import dump_line
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.decision_log.join import ALL_TIME
from branchwise_pipelines.decision_log.outcomes import Case, KnownOutcome
from branchwise_pipelines.feedback.live import report_live
from branchwise_pipelines.feedback.promises import PromiseMonitor, measure_evidence
from branchwise_serve.control.promises import PromiseWatcher
from branchwise_serve.control.routes import Route
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import DecisionSettings
from logged import START, answered, decision, outcome, write_log
from toy_task import QUESTIONS

ALARM = math.log(20)


@pytest.fixture(scope="module")
def model(backbone_of, tmp_path_factory):
    folder = save_encoder_checkpoint(
        tmp_path_factory.mktemp("promising") / "model", backbone_of("bert"), "apart"
    )
    proven = {"status": "proven", "threshold": 0.1}
    promises = [
        Promise(kind="min_recall", answer="true", rate=0.9, **proven),
        Promise(kind="error_rate", rate=0.1, **proven),
    ]
    policy = ActionPolicy(name="round", question=QUESTIONS["round"], costs={"error": 1}).with_promises(
        promises
    )
    changes = {"policies": [policy], "created": datetime.fromtimestamp(START, UTC)}
    write_revision(folder, Manifest.read(folder).model_copy(update=changes))
    return fetch_model(folder)


def decided(model, action, seconds=0):
    acted_on = None if action == "review" else action
    answer = answered(QUESTIONS["round"], [0.5, 0.5], action, acted_on=acted_on)
    return decision(seconds=seconds, model=model.uri, round=answer)


def judge(model, *kinds):
    """Each kind is a count, an action and the label, if any came."""
    monitor = PromiseMonitor({model.uri: model}.get)
    for count, action, label in kinds:
        list(
            monitor.watch(
                [Case(decided(model, action), {"round": KnownOutcome(label)} if label else {})] * count
            )
        )
    return monitor.report()


def test_a_promise_that_just_holds_is_seldom_called_broken_however_often_it_is_read():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        failures = rng.binomial(25, 0.05, 80)
        reads = (measure_evidence(np.arange(n), 25 - failures[:n], failures[:n], 0.05) for n in range(1, 81))
        alarms += max(reads) >= ALARM
    assert alarms <= 5


def test_a_long_good_record_does_not_hide_a_change():
    failures = np.array([0] * 10_000 + [5] * 8)
    assert measure_evidence(np.arange(len(failures)), 25 - failures, failures, 0.05) >= ALARM


def test_checking_flagged_cases_more_often_hides_no_miss(model):
    """One in twenty of what it lets through is checked, so the 20 misses stand for 400."""
    flagged = [(400, "true", "true"), (100, "review", "false")]
    recall, _ = judge(model, *flagged, (20, "false", "true"), (180, "false", "false"), (3800, "false", None))
    assert (recall.status, recall.measured) == ("broken", pytest.approx(0.5))
    assert judge(model, *flagged, (4000, "false", None))[0].status == "unknown"


@pytest.mark.parametrize(("mistakes", "status"), [(30, "holds"), (300, "broken")])
def test_where_only_mistakes_are_reported_the_rest_are_right(model, mistakes, status):
    _, error = judge(model, (mistakes, "true", "false"), (1000, "true", None), (500, "review", "false"))
    assert (error.status, error.measured) == (status, pytest.approx(mistakes / (1000 + mistakes)))


def test_the_report_and_the_endpoint_both_notice_when_outcomes_turn(model, tmp_path):
    decisions = [decided(model, "true", seconds) for seconds in range(200)]
    log = write_log(
        tmp_path / "log", decisions, [outcome(each, "round", label=True) for each in decisions[:100]]
    )
    monitor, route = Monitor(tmp_path / "events"), Route(model, "pool")
    watcher = PromiseWatcher(DecisionSettings(location=str(log.root)), monitor)

    def look(routes=(route,)):
        asyncio.run(watcher.check(routes))
        return report_live(log, ALL_TIME, 1).promises[1].status, monitor.watched[
            route.label, "promise_broken"
        ]

    assert look() == ("holds", None)
    log.append("outcomes", (dump_line(outcome(each, "round", was_right=False)) for each in decisions[140:]))
    status, alert = look()
    assert status == "broken" and "an error rate of 10% is broken: 37.5% in 160 cases" in alert
    assert json.loads((tmp_path / "events").read_text())["reason"] == "promise_broken"
    assert look([Route(model.with_manifest(policies=[]), "pool")])[1] is None
