"""`bench` gives each tier the requests that callers would, and no cache helps it."""

import asyncio
import json
import tarfile
from collections import Counter

from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from archives import ARCHIVES
from branchwise import Decider
from branchwise.contract.json import sort_keys
from branchwise_serve.client.bench import Load, find_rate
from worded import draw_records


def bench(answer, requests, is_cached=False):
    """Returns the requests of one trial, as the server got them."""
    received = []

    async def handle(call):
        received.append(await call.json())
        return web.json_response(answer(received[-1]))

    async def run():
        app = web.Application()
        app.router.add_post("/v1/systemone", handle)
        async with Server(app, host="127.0.0.1") as server:
            load = Load(f"http://127.0.0.1:{server.port}", None, requests, is_cached)
            return await find_rate(load, lambda trial: None, 60_000, 95, 2 * len(requests) / 40, 40)

    return received[-asyncio.run(run()).trials[-1].sent :]


def test_the_words_answer_what_they_would_for_callers_and_no_other_state_repeats(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / "worded-2.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    decider = Decider.load(tmp_path / "worded")
    states = [*(record["state"] for record in draw_records(15)), *(f"zebra number {n}" for n in range(5))]
    easy = {state for state in states if not decider.decide(state)["usage"]["input_tokens"]}
    assert 0 < len(easy) <= 15

    sent = bench(decider.decide, [{"state": state, "x_ask": "all"} for state in states])
    counts = Counter(request["state"] for request in sent)
    assert counts.keys() & set(states) == easy
    assert max(count for state, count in counts.items() if state not in easy) == 1


def test_the_bulk_of_a_json_state_changes_whichever_key_is_read_first():
    state = {"age": 3, "notes": "a long text " * 20, "town": "Hull"}
    sent = bench(lambda request: {}, [{"state": state}])
    read = [json.dumps(sort_keys(request["state"], list(state))) for request in sent]
    assert len({text[:40] for text in read}) > len(read) / 2
    assert all(request["state"]["notes"].endswith(state["notes"]) for request in sent)
    assert all(request == {"state": state} for request in bench(lambda request: {}, [{"state": state}], True))
