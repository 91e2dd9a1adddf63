"""A teacher at a URL, against a server on loopback that misbehaves on demand. serve/ has a real one."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from branchwise import BranchwiseError, InputError
from branchwise.contract.records import Record
from branchwise.contract.schema import validated
from branchwise_pipelines.recipe.teaching import KEY_VARIABLE, Teacher
from branchwise_pipelines.teacher import endpoint
from branchwise_pipelines.teacher.asking import Taught, answerer_for, ask

QUESTION = {"type": "noul", "instructions": "Is it?", "taught_by": "nobody yet"}
ANSWER = {"model": "big/7", "answers": {"q": {"type": "noul", "noul": 0.9}}, "usage": {"input_tokens": 1}}


def records(count):
    return [Record(state=f"row {number}", questions={"q": QUESTION}) for number in range(count)]


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path))
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.001)
    server = SimpleNamespace(calls=[], reply=lambda body: (200, ANSWER, {}))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.calls.append(
                SimpleNamespace(at=time.monotonic(), body=body, key=self.headers["authorization"])
            )
            status, reply, headers = server.reply(body)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.socket.listen(64)
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        server.url = f"http://127.0.0.1:{http.server_port}"
        server.ask = lambda count, **keys: ask(answerer_for(Teacher(url=server.url, **keys)), records(count))
        yield server
        http.shutdown()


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


def test_after_an_outage_it_asks_only_what_is_left(server):
    server.reply = lambda body: (503, {}, {}) if body["state"] >= "row 5" else (200, ANSWER, {})
    with pytest.raises(BranchwiseError, match="answers so far are kept"):
        server.ask(10)
    server.calls.clear()
    server.reply = lambda body: (200, ANSWER, {})
    assert len(server.ask(10)) == 10
    assert sorted(call.body["state"] for call in server.calls) == [f"row {number}" for number in range(5, 10)]


@pytest.mark.parametrize("header", [{"retry-after": "0.3"}, {"retry-after-ms": "300"}])
def test_it_waits_as_long_as_it_is_told(server, header):
    server.reply = lambda body: (429, {}, header) if len(server.calls) == 1 else (200, ANSWER, {})
    server.ask(1)
    first, second = server.calls
    assert second.at - first.at >= 0.3


def test_it_keeps_to_its_own_rate(server):
    started = time.monotonic()
    server.ask(9, rate=20)
    assert max(call.at for call in server.calls) - started >= 8 / 20


def test_a_refused_row_is_told_apart_and_is_not_stored(server):
    server.reply = lambda body: (
        (400, {"detail": "too long"}, {}) if body["state"] == "row 1" else (200, ANSWER, {})
    )
    refusals = [answer for answer in server.ask(3).values() if not isinstance(answer, Taught)]
    assert len(refusals) == 1 and "too long" in refusals[0]
    server.ask(3)
    assert [call.body["state"] for call in server.calls[3:]] == ["row 1"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {}, {}), f"refuses the key .401.. Set {KEY_VARIABLE}"),
        (
            (400, {"detail": "unknown model, for secret"}, {}),
            r"refuses every request.*unknown model, for \[the key\]",
        ),
        ((307, {}, {"location": "/elsewhere"}), "not a System One endpoint. It replied 307"),
        ((200, {"hello": 1}, {}), "not a System One endpoint"),
        ((200, ANSWER | {"answers": {}}, {}), "not a System One endpoint"),
        ((200, ANSWER | {"answers": {"q": {"type": "noul", "noul": 7}}}, {}), "not a System One endpoint"),
    ],
)
def test_a_fault_that_no_retry_mends_stops_it_early(server, monkeypatch, reply, message):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    server.reply = lambda body: reply
    with pytest.raises(InputError, match=message):
        server.ask(200)
    assert len(server.calls) < 40


@pytest.mark.parametrize("url", ["https://me:secret@127.0.0.1", "https://127.0.0.1?key=secret", "http://"])
def test_a_url_with_a_secret_or_no_host_is_refused(url):
    with pytest.raises(InputError) as refusal:
        validated(Teacher, url)
    assert "secret@" not in str(refusal.value)
