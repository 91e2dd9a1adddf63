"""Logged feedback and conversations, from users' files to records."""

import pytest

from branchwise import InputError
from shown import make_records

LOG = "text,label,sent_to,right,chance\na,,Billing,yes,0.5\nb,shipping,billing,0,1\nc,,shipping,FALSE,0.25\n"
COLUMNS = {"action": "sent_to", "outcome": "right", "propensity": "chance"}


def teams(folder, log=LOG, **settings):
    source = {
        "state": "text",
        "questions": {"team": {"type": "choice", "label": "label", "feedback": COLUMNS}},
    }
    return [record.questions["team"] for record in make_records(folder, {"log.csv": log}, source, **settings)]


def test_a_row_has_its_label_or_else_its_feedback(tmp_path):
    first, second, third = teams(tmp_path)
    assert (first.action(), first.feedback.outcome, first.feedback.propensity, first.label) == (
        0,
        1,
        0.5,
        None,
    )
    assert (second.label, second.feedback) == ("shipping", None)
    assert (third.action(), third.feedback.outcome, third.feedback.propensity) == (1, 0, 0.25)


def test_a_redacted_option_is_still_the_action(tmp_path):
    assert teams(tmp_path, redact={"team": "shipping"})[2].feedback.action == "[team]"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("d,,billing,maybe,0.5", "'right' holds 'maybe'"),
        ("d,,billing,,0.5", "'right' is empty. Leave out"),
        ("d,,billing,2,0.5", "feedback.outcome"),
        ("d,,billing,1,0", "feedback.propensity"),
    ],
)
def test_bad_feedback_names_its_line_and_cause(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 5.*{message}"):
        teams(tmp_path, LOG + row)


@pytest.mark.parametrize(
    ("state", "answer", "message"),
    [
        ('"a"', '"label": true', "must be a list of one or more turns"),
        ('["a"]', '"feedback": {"action": "perhaps", "outcome": 1}', "action 'perhaps' is not an answer"),
        ('["a"]', '"feedback": {"action": true, "outcome": 1, "propensty": 1}', "propensty"),
    ],
)
def test_a_bad_record_is_refused(tmp_path, state, answer, message):
    line = f'{{"state": {state}, "questions": {{"q": {{"type": "noul", "instructions": "?", {answer}}}}}}}'
    with pytest.raises(InputError, match=message):
        make_records(tmp_path, {"records.jsonl": line}, {"conversation": True})
