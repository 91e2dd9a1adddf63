"""A System One endpoint on loopback that misbehaves on demand."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise_pipelines.recipe.teaching import Teacher
from branchwise_pipelines.teacher.asking import ask, make_answerer
from written import answer

QUESTIONS = {
    "choice": {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys("abcd")},
    "score": {"type": "score", "instructions": "How much?", "criteria": ["low", "middle", "high"]},
    "noul": {"type": "noul", "instructions": "Is it?"},
}


def records(count, **questions):
    unasked = {
        name: each | {"taught_by": "nobody"} for name, each in (questions or {"q": QUESTIONS["noul"]}).items()
    }
    return [Record(state=f"row {number}", questions=unasked) for number in range(count)]


def warned(*kinds):
    return {"x_warnings": [{"type": kind, "message": f"the cause of {kind}"} for kind in kinds]}


def answering(body, model="big/7", on_state=(), **changes):
    """Returns a status, a body and headers. The last outcome gets 0.7, and `changes` go by question id."""
    answers = {}
    for name, question in Request.model_validate(body).questions.items():
        others = len(question.outcomes) - 1
        answers[name] = answer(question, [0.3 / others] * others + [0.7]) | changes.get(name, {})
    return 200, {"model": model, "answers": answers, "usage": {"input_tokens": 1}} | warned(*on_state), {}


@contextmanager
def mock_teacher(port=0):
    """Set `reply` to change it. A body is JSON, bytes or an iterator of bytes, and no status is a hang-up."""
    server = SimpleNamespace(calls=[], reply=answering, listing={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, server.listing, {})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            call = SimpleNamespace(at=time.monotonic(), body=body, key=self.headers["authorization"])
            call.traceparent = self.headers["traceparent"]
            server.calls.append(call)
            self.send(*server.reply(body))

        def send(self, status, body, headers):
            if not status:
                return
            body = json.dumps(body).encode() if isinstance(body, dict) else body
            with suppress(OSError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.writelines([body] if isinstance(body, bytes) else body)

        def log_message(self, *arguments):
            pass

    def ask_about(rows, **keys):
        server.calls.clear()
        rows = records(rows) if isinstance(rows, int) else rows
        return ask(make_answerer(Teacher(url=server.url, **keys)), rows)

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as http:
        http.socket.listen(64)
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        server.url = f"http://127.0.0.1:{http.server_port}"
        server.ask = ask_about
        try:
            yield server
        finally:
            http.shutdown()
