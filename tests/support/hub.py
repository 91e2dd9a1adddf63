"""A Hugging Face hub on loopback, with the faults of the real one and of its mirrors."""

import hashlib
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from transformers import AutoModelForCausalLM

COMMIT, TOKEN = "5eed" * 10, "hf_accepted"


class Hub(ThreadingHTTPServer):
    """It serves files, and like a mirror refuses to list them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.gated, self.requests = {}, set(), []
        # By a file's name, how many more times it is refused with a 429, and cut off halfway.
        self.limited, self.dropped = Counter(), Counter()
        # A mirror's refusals do not say what kind they are.
        self.is_mirror = False
        self.commit = COMMIT

    def publish(self, name, folder):
        self.repositories[name] = folder
        return name


def shard(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="80kB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if not (asked := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)):
            return self._reply(403)
        repository, revision, name = asked.groups()
        if repository not in hub.repositories:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        if repository in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if revision not in ("main", hub.commit):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if hub.limited[name] > 0:
            hub.limited[name] -= 1
            return self._reply(429, {"Retry-After": "0"})
        if not (file := hub.repositories[repository] / name).is_file():
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        return self._send(name, file.read_bytes())

    do_HEAD = do_GET

    def _send(self, name, content):
        headers = {"X-Repo-Commit": self.server.commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self._reply(206 if start else 200, headers, len(content) - start)
        if self.command == "GET":
            is_dropped = self.server.dropped[name] > 0
            self.server.dropped[name] -= is_dropped
            self.wfile.write(content[start : (start + len(content)) // 2 if is_dropped else None])

    def _reply(self, status, headers=None, length=0):
        self.send_response(status)
        if self.server.is_mirror and status >= 400:
            headers = {}
        for name, value in {"Content-Length": length, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *unused):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
