"""A small model that escalates to another endpoint."""

import pytest

from answers import save_encoder_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.lifecycle.escalate import set_escalation
from branchwise.lifecycle.versions import import_model
from calling import call, endpoint
from mock_teacher import mock_teacher
from toy_task import QUESTIONS, boxes

REQUESTS = [{"state": state, "questions": {"colour": QUESTIONS["colour"]}} for state in boxes(100)]
NEW = {"state": "a box", "questions": {"new": {"type": "noul", "instructions": "is it new"}}}


@pytest.fixture
def pair(backbone_of, tmp_path):
    small = str(save_encoder_checkpoint(tmp_path / "small", backbone_of("bert"), "apart", "small"))
    records = [each | {"questions": {"colour": QUESTIONS["colour"] | {"label": "blue"}}} for each in REQUESTS]
    with mock_teacher() as server:
        data = write_records(tmp_path / "held-out.jsonl", records)
        assert set_escalation(small, data, server.url, 0.25, None, is_dry_run=False).escalated.share == 0.25
        server.calls.clear()
        yield small, server


def assert_escalates(decide, server):
    answers = [decide(request)["answers"]["colour"] for request in REQUESTS]
    theirs = [(each["choice"], each["x_model"]) for each in answers if "x_escalated" in each]
    assert theirs == [("blue", "big/7")] * 25
    assert len(server.calls) == 25
    assert decide(NEW)["answers"]["new"]["noul"] == pytest.approx(0.7)
    server.reply = lambda body: (400, {}, {})
    answer = decide(NEW)["answers"]["new"]
    assert answer["x_action"] == "review"
    assert "escalation_failed" in {warning["type"] for warning in answer["x_warnings"]}


def test_the_least_sure_share_goes_to_the_url_and_a_failure_falls_back(pair):
    small, server = pair
    assert_escalates(Decider.load(small).decide, server)


@pytest.mark.slow
def test_an_endpoint_escalates_alike(pair, tmp_path):
    small, server = pair
    with endpoint(tmp_path, small) as (url, _):
        assert_escalates(lambda request: call(url, request | {"model": "small"})[1], server)


def test_a_checkpoint_from_elsewhere_calls_no_address_that_nobody_here_has_named(pair, tmp_path, monkeypatch):
    small, server = pair
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "elsewhere"))
    for use in (lambda: Decider.load(small).decide(NEW), lambda: import_model(small)):
        with pytest.raises(InputError, match="which nobody here has named"):
            use()
    assert not server.calls
