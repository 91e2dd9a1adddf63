"""A teacher at a URL, against a server on loopback that misbehaves on demand. serve/ has a real one."""

import base64
import gzip
import html
import json
import logging
import random
import re
import string
import time
from itertools import repeat
from urllib.parse import quote as percent_encode

import numpy as np
import pytest

from branchwise import BranchwiseError, InputError
from branchwise.contract.schema import validated
from branchwise.formats.lines import write_gzipped
from branchwise.formats.teacher_answers import AnswerStore, make_answer_key
from branchwise.remote import client
from branchwise.remote.address import KEY_VARIABLE
from branchwise.remote.quoting import quote
from branchwise.remote.replies import adds_up
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.asking import Taught, WarnedAnswer, make_answerer
from mock_teacher import QUESTIONS, answering, mock_teacher, records, warned

KEY = "sk-te/st+0123456789abcdefXYZ"


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path))
    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 0.001)
    with mock_teacher() as server:
        yield server


def only_for(states, reply):
    return lambda body: reply(body) if body["state"] in states else answering(body)


def failures(answers):
    return [answer for answer in answers.values() if isinstance(answer, str)]


def asked(server):
    return {call.body["state"] for call in server.calls}


def dripping():
    for _ in range(300):
        time.sleep(0.1)
        yield b" "


def store_in_version_1(server, rows, probabilities):
    lines = (
        {
            "format_version": 1,
            "key": make_answer_key(row.state, question),
            "teacher": f"big/7 at {server.url}",
        }
        | {"probabilities": probabilities[name]}
        for row in rows
        for name, question in row.questions.items()
    )
    file = AnswerStore.open(f"jev-latest at {server.url}").folder / "old.jsonl.gz"
    write_gzipped(file, (json.dumps(line).encode() for line in lines))


def test_it_sends_only_the_question_with_the_key_and_names_who_answered(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    (answer,) = server.ask(1, model="big").values()
    (call,) = server.calls
    question = {"type": "noul", "instructions": "Is it?", "criteria": None}
    assert (call.key, call.body) == (
        "Bearer secret",
        {"model": "big", "state": "row 0", "questions": {"q": question}},
    )
    assert answer.teacher == f"big/7 at {server.url}"


@pytest.mark.parametrize(
    ("cards", "sent"),
    [({"a": "A"}, "a"), ({"a": "A", "jev-latest": "B", "b": "B"}, "b"), ({}, "jev-latest")],
)
def test_a_bare_url_asks_the_endpoints_own_default_and_keeps_its_stored_answers(server, cards, sent):
    server.listing = {"models": [{"name": name, "description": text} for name, text in cards.items()]}
    store_in_version_1(server, records(30), {"q": [0.1, 0.9]})
    answers = server.ask(31)
    assert [call.body["model"] for call in server.calls] == [sent, sent]  # the check, and the new row
    assert sorted(round(np.exp(answer.logits[1]), 6) for answer in answers.values()) == [0.7] + [0.9] * 30


@pytest.mark.parametrize(
    ("host", "count"),
    [("api.typesafe.ai", 1), ("TypeSafe.ai.:443/v1", 1), ("nottypesafe.ai", 0), ("typesafe.ai.example", 0)],
)
def test_typesafes_terms_are_mentioned_once_before_any_call(host, count, caplog):
    make_answerer(Teacher(url=f"https://{host}"))
    assert caplog.text.count("restrict training") == count


def test_after_an_outage_it_asks_only_what_is_left(server):
    left = iter(range(5))
    server.reply = lambda body: (503, {}, {}) if next(left, None) is None else answering(body)
    with pytest.raises(BranchwiseError, match=r"does not answer.*503.*answers so far are kept"):
        server.ask(500)
    assert len(server.calls) < 50
    server.reply = answering
    assert not failures(server.ask(500))
    assert len(server.calls) == 495 + 1


@pytest.mark.parametrize("header", [{"retry-after": "0.3"}, {"retry-after-ms": "300"}])
def test_it_waits_as_long_as_it_is_told_and_says_so(server, header, monkeypatch, caplog):
    monkeypatch.setattr(client, "STALL_SECONDS", 0.05)
    server.reply = lambda body: (429, {}, header) if len(server.calls) == 1 else answering(body)
    server.ask(1)
    first, second = server.calls
    assert second.at - first.at >= 0.3
    assert "Still waiting" in caplog.text and "It replied 429" in caplog.text


def test_it_keeps_to_its_own_rate(server):
    started = time.monotonic()
    server.ask(9, rate=20)
    assert max(call.at for call in server.calls) - started >= 8 / 20


BAD_ROWS = {
    "too long": lambda body: (
        400,
        {"input": "x" * 900, "detail": {"message": "too long"}, "z": "x" * 900},
        {},
    ),
    "500.*it broke": lambda body: (500, {"detail": "it broke"}, {}),
    "503": lambda body: (503, {}, {"retry-after-ms": "1"}),
    "429": lambda body: (429, {}, {}),
    "403: 'Blocked'": lambda body: (403, b"<html><style>" + b"a{}" * 900 + b"</style>Blocked</html>", {}),
    "the cause of escalation_failed": lambda body: answering(body, q=warned("escalation_failed")),
    "Invalid JSON": lambda body: (200, b'{"model": "bi', {}),
    "call failed": lambda body: (None, None, {}),
    "over 8 MiB": lambda body: (200, repeat(b" " * 2**20), {}),
    "is over 8": lambda body: (200, gzip.compress(b" " * 2**24, 1), {"content-encoding": "gzip"}),
}


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("cause", BAD_ROWS)
def test_one_row_never_blocks_a_teacher_and_is_asked_again(server, cause, count):
    server.reply = only_for(["row 0"], BAD_ROWS[cause])
    (failure,) = failures(server.ask(count))
    assert re.search(cause, failure)
    assert sum(call.body["state"] == "row 0" for call in server.calls) <= client.MAX_ATTEMPTS
    server.reply = answering
    assert not failures(server.ask(count))
    assert len(server.calls) <= 2


def test_a_reply_that_never_ends_is_a_bad_row_after_one_try(server):
    server.reply = only_for(["row 0"], lambda body: (200, dripping(), {}))
    (failure,) = failures(server.ask(3, timeout=2))
    assert "no whole reply in 2 s" in failure
    assert sum(call.body["state"] == "row 0" for call in server.calls) == 1


def test_a_passing_fault_loses_no_row(server):
    server.reply = lambda body: (502, {}, {}) if 5 < len(server.calls) < 20 else answering(body)
    assert not failures(server.ask(40))


@pytest.mark.parametrize("status", [400, 403, 500])
def test_earlier_refusals_never_block_it_even_once_it_has_gone(server, status):
    bad = {f"row {number}" for number in range(25)}
    server.reply = only_for(bad, lambda body: (status, {"detail": "not this"}, {}))
    for _ in range(2):
        assert sum("not this" in failure for failure in failures(server.ask(150))) == 25
        assert bad <= asked(server)
    server.reply = lambda body: (None, None, {})
    assert len(failures(server.ask(150))) == 25
    assert len(failures(server.ask(150, most_calls=0))) == 25 and not server.calls
    with pytest.raises(BranchwiseError, match="does not answer"):
        server.ask(151)


@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {}, {}), f"refuses the key.*401.*Set {KEY_VARIABLE}"),
        ((403, {"detail": {"error_type": "authentication_error"}}, {}), "refuses the key"),
        ((403, b"<html>No</html>", {}), f"forbids every request.*{KEY_VARIABLE}"),
        ((402, {"detail": "billing_error"}, {}), "wants payment.*billing_error"),
        ((307, {}, {"location": "/elsewhere"}), "not a System One endpoint. It replied 307"),
        ((200, {"hello": 1}, {}), "not a System One endpoint"),
        ((429, {}, {"retry-after": "3600"}), "asks for a wait of 3,600 s"),
    ],
)
def test_a_fault_of_the_teachers_own_stops_it_early(server, reply, message, count):
    server.reply = lambda body: reply
    with pytest.raises(BranchwiseError, match=message):
        server.ask(count)
    assert len(server.calls) < 40


@pytest.mark.parametrize("spared", [None, "Hello."])
def test_a_teacher_that_refuses_every_row_stops_it_early(server, monkeypatch, spared):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    refusal = (400, {"detail": "unknown model, for secret"}, {})
    server.reply = lambda body: answering(body) if body["state"] == spared else refusal
    with pytest.raises(InputError, match=r"refuses every request.*unknown model, for \[the key\]"):
        server.ask(200)
    assert len(server.calls) < 40


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("choice", {"probabilities": {"a": 0.4}}, "1 of 4 answers to 'q'"),
        ("choice", {"probabilities": {"a": 0.6, "b": 0.4}}, "2 of 4"),
        ("choice", {"probabilities": dict.fromkeys("abcd", 1.0)}, "add up to 4"),
        ("choice", {"probabilities": dict.fromkeys("abcd", 0) | {"a": 0.4}}, "add up to 0.4"),
        ("choice", {"probabilities": dict.fromkeys("abcde", 0.2)}, "unknown option 'e'"),
        ("score", {"probabilities": {"2": 1.0}}, "1 of 3"),
        ("score", {"probabilities": dict.fromkeys("012", 0.5)}, "add up to 1.5"),
        ("score", {"probabilities": {"0": -0.5, "1": 0.5, "2": 1}}, "between 0 and 1"),
        ("noul", {"noul": 7}, "between 0 and 1"),
        ("noul", {"noul": float("nan")}, "between 0 and 1"),
        ("choice", {"type": "noul", "noul": 0.5}, "no choice answer"),
    ],
)
def test_partial_probabilities_are_refused_and_never_stored(server, kind, change, cause):
    rows = records(2, q=QUESTIONS[kind])
    server.reply = only_for(["row 0"], lambda body: answering(body, q=change))
    (failure,) = failures(server.ask(rows))
    assert cause in failure
    assert len(failures(server.ask(rows, most_calls=0))) == 1


@pytest.mark.parametrize("seed", range(3))
def test_any_honest_rounding_adds_up_and_no_doubled_distribution_does(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        chances = rng.dirichlet(np.full(rng.integers(1, 256), rng.choice([0.01, 0.3, 3])))
        assert adds_up(chances.round(rng.integers(2, 7)).tolist())
        assert not adds_up((2 * chances).tolist())


def test_what_rounding_took_does_not_become_certainty(server):
    options = [f"option {number:03}" for number in range(255)]
    rounded = dict.fromkeys(options, 0.0) | {options[0]: 0.4}
    server.reply = lambda body: answering(body, q={"probabilities": rounded})
    (answer,) = server.ask(records(1, q=QUESTIONS["choice"] | {"criteria": dict.fromkeys(options)})).values()
    assert np.exp(answer.logits[0]) == pytest.approx(0.4, abs=0.005)


@pytest.mark.parametrize(
    ("on_answer", "on_state", "expected"),
    [
        (warned("untrained_question"), [], ["untrained_question"]),
        (warned("untrained_option", "costs_lost"), ["length"], ["length", "untrained_option"]),
        ({}, ["off_topic"], ["off_topic"]),
        (warned("costs_lost"), [], None),
        ({"x_escalated": "off_topic"}, ["off_topic"], None),
        ({"x_escalated": "untrained"} | warned("untrained_question"), [], ["untrained_question"]),
        ({"probabilities": {"a": 0.1, "out_of_scope": 0.9}}, ["off_topic"], None),
    ],
)
def test_a_guess_teaches_nothing_unless_its_warnings_are_ignored(server, on_answer, on_state, expected):
    rows = records(1, q=QUESTIONS["choice"] | {"criteria": dict.fromkeys(["out_of_scope", "a"])})
    server.reply = lambda body: answering(body, on_state=on_state, q=on_answer)
    for most_calls in (None, 0):
        (answer,) = server.ask(rows, most_calls=most_calls).values()
        assert answer == WarnedAnswer(expected) if expected else isinstance(answer, Taught)
    (answer,) = server.ask(rows, most_calls=0, ignore_warnings=expected or []).values()
    assert isinstance(answer, Taught)


def test_partial_answers_and_guesses_of_version_1_are_asked_again(server, caplog):
    rows = records(20, partial=QUESTIONS["choice"], guessed=QUESTIONS["score"], sound=QUESTIONS["noul"])
    store_in_version_1(server, rows, {"partial": [0.4, 0, 0, 0], "guessed": [0, 0, 1], "sound": [0.1, 0.9]})
    server.reply = lambda body: answering(body, guessed=warned("untrained_question"))
    answers = server.ask(rows)
    for row in rows:
        partial, guessed, sound = (
            answers[make_answer_key(row.state, each)] for each in row.questions.values()
        )
        assert np.exp(partial.logits) == pytest.approx([0.1, 0.1, 0.1, 0.7])
        assert guessed == WarnedAnswer(["untrained_question"])
        assert np.exp(sound.logits) == pytest.approx([0.1, 0.9])
    assert (
        "20 stored answers do not add up" in caplog.text and "20 stored answers do not record" in caplog.text
    )


def test_stored_answers_last_as_long_as_the_endpoints_version(server, caplog):
    server.ask(10)
    server.ask(10)
    assert len(server.calls) == 1
    server.reply = lambda body: answering(body, "big/8")
    with pytest.raises(InputError, match="would get 10 calls"):
        server.ask(10, most_calls=5)
    assert {answer.teacher for answer in server.ask(10).values()} == {f"big/8 at {server.url}"}
    assert "the 10 stored answers of 'big/7 at" in caplog.text
    server.ask(10)
    assert len(server.calls) == 1


def has_part_of(key, text):
    return any(key[start : start + 8] in text for start in range(len(key) - 7))


@pytest.mark.parametrize("seed", range(3))
def test_no_quotation_holds_the_key_however_it_is_spelled_or_cut(monkeypatch, seed):
    rng = random.Random(seed)
    for _ in range(25):
        key = "".join(rng.choices(string.ascii_letters + string.digits + '/+=&"\\<', k=rng.randint(12, 80)))
        monkeypatch.setenv(KEY_VARIABLE, key)
        escaped = "".join(f"\\u{ord(letter):04x}" for letter in key)
        slashed = json.dumps(key).replace("/", "\\/")
        encoded = base64.b64encode(bytes(rng.randrange(3)) + key.encode()).decode()
        forms = [
            key[:-3],
            key[2:],
            escaped,
            slashed,
            json.dumps(slashed),
            percent_encode(key),
            html.escape(key),
        ]
        for form in [*forms, encoded]:
            assert "[the key]" in quote(f"bad {form} indeed")
            quoted = quote(f"{'.' * rng.randint(150, 200)} {form} {'.' * rng.choice([0, 190, 900])}")
            assert not has_part_of(key, quoted) and not has_part_of(form, quoted)


def test_the_key_reaches_no_file_log_or_reason(server, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    replies = {
        "row 0": lambda body: (400, {"auth": f"Bearer {KEY}"}, {"set-cookie": f"{KEY}(=1; {KEY}"}),
        "row 1": lambda body: (200, {"answers": {KEY: 1}}, {}),
        "row 2": lambda body: answering(
            body, q={"x_warnings": [{"type": "escalation_failed", "message": KEY}]}
        ),
        "row 3": lambda body: (200, {}, {f"bad {KEY}": "header"}),
    }
    server.reply = lambda body: replies.get(body["state"], lambda body: answering(body, "m" * 85 + KEY))(body)
    with caplog.at_level(logging.INFO):
        answers = server.ask(6)
    assert len(failures(answers)) == 4
    stored = "".join(gzip.decompress(file.read_bytes()).decode() for file in tmp_path.rglob("*.gz"))
    assert "[the key]" in stored and not has_part_of(KEY, f"{stored} {answers} {caplog.text}")


@pytest.mark.parametrize(
    "url",
    [
        "https://me:secret@127.0.0.1",
        "https://secret@127.0.0.1",
        "https://me:secret/word@127.0.0.1",
        "https://127.0.0.1?key=secret",
        "https://127.0.0.1#secret",
        f"https://127.0.0.1/{KEY}/secret",
        "http://",
    ],
)
def test_a_url_with_a_secret_or_no_host_is_refused(url, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with pytest.raises(InputError) as refusal:
        make_answerer(validated(Teacher, url))
    assert "secret" not in str(refusal.value).replace("no secret", "")
