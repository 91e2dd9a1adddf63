"""The batch route and the words tier over real HTTP and links, for the pins' models, against `Decider`."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import numpy as np
import pytest
from test_pinned_batches import assert_alike
from test_pinned_decisions import ASKED, COLOUR, TEXTS, copy_model, root  # noqa: F401

from branchwise import Decider
from branchwise.artifacts.checkpoint import WORDS
from branchwise.decision.words import Words
from branchwise.formats.decision_log import Decision, DecisionLog, read_lines
from branchwise.formats.manifest import WordsTier
from branchwise.loading.resolve import fetch_model
from branchwise.loading.words import dump_words
from branchwise.model.words import GROUP_BITS, FeatureGroup, WordWeights, hash_states
from branchwise.registry.aliases import Canary
from branchwise_serve.control.keys import parse_keys
from branchwise_serve.control.routes import first_routes
from branchwise_serve.settings import ServeSettings
from in_memory import in_one_process

SINGLE, BATCH = "/v1/systemone", "/v1/systemone/batch"
EASY, HARD = "the a small red square", "the box"
# The words are sure of the last's answers, but less than its escalation threshold asks.
STATES = [*TEXTS, HARD, {"size": "large", "colour": ["red", 3]}, "red 4111", "red" + " of the box a and" * 3]
ALL = {"x_ask": "all"}


@pytest.fixture(scope="module")
def models(root):  # noqa: F811
    """Adds `worded` and `worded-pair`, whose words take "red" for the first answer to the first questions."""
    hashes = hash_states(["red"], [{}], [FeatureGroup.WORDS])[FeatureGroup.WORDS].hashes
    questions = [{"index": index, "outcomes": 3, "threshold": 0.5} for index in (0, 1)]
    tier = WordsTier(
        questions=[*questions, {"index": 2, "outcomes": 2, "threshold": 0.6}],
        min_familiar_share=0,
        min_familiar_count=0,
    )
    weights = WordWeights(hashes, np.array([[9, 0, 0, 9, 0, 0, 9, 0]], np.float32))
    words = Words(tier, weights, np.zeros(8, np.float32), np.ones(2**GROUP_BITS, bool), {})
    for source, name in (("encoder", "worded"), ("pair", "worded-pair")):
        copy_model(root / source, root / name, words=tier.model_dump())
        (root / name / WORDS).write_bytes(dump_words(words))
    return root


@pytest.fixture
def serve(models, tmp_path):
    @asynccontextmanager
    async def serve(model, change=lambda route: route, **given):
        settings = ServeSettings(log=tmp_path / "log", queue_seconds=600, **{"queue_tokens": 10**6} | given)
        routes = list(map(change, first_routes([str(models / model)])))
        async with in_one_process(routes, settings) as endpoint, aiohttp.ClientSession() as session:

            async def post(path, body, key=""):
                url, headers = f"http://127.0.0.1:{endpoint.port}{path}", {"Authorization": f"Bearer {key}"}
                async with session.post(url, json={"model": model} | body, headers=headers) as reply:
                    return reply.status, await reply.json(), reply.headers

            endpoint.post = post
            yield endpoint

    return serve


def count(endpoint, name, **labels):
    return endpoint.monitor.registry.get_sample_value(f"branchwise_{name}_total", labels)


@pytest.mark.parametrize("model", ["causal", "larger-is-short", "worded", "worded-pair"])
def test_a_batch_and_requests_that_arrive_together_get_deciders_answers(serve, models, model):
    decider = Decider.load(models / model)
    asked = [ALL, {"x_ask": ["round"]}, *({"questions": one["questions"]} for one in ASKED[3:])]
    states = [*STATES, "the large box " * 30]

    async def run():
        async with serve(model, engine={"pack_tokens": 256}) as endpoint:
            for questions in asked:
                expected = [decider.decide(questions | {"state": state}) for state in states]
                _, batch, _ = await endpoint.post(BATCH, questions | {"states": states})
                singles = (endpoint.post(SINGLE, questions | {"state": state}) for state in states)
                for found in ([body for _, body, _ in await asyncio.gather(*singles)], batch["results"]):
                    # Only an endpoint's warning of a failed escalation quotes the type of error.
                    assert_alike(json.loads(json.dumps(found).replace("max_tokens_exceeded: ", "")), expected)
                tokens = sum(one["usage"]["input_tokens"] for one in expected)
                assert batch["total_usage"] == {"input_tokens": tokens, "output_tokens": 0}
            if model == "worded-pair":
                tiers = ("words", "escalated")
                assert all(count(endpoint, "answers", model=model, tier=tier) for tier in tiers)
                referred = decider.decide(ALL | {"state": STATES[-1]})
                assert (
                    not referred["usage"]["input_tokens"] and "x_escalated" in referred["answers"]["colour"]
                )

    asyncio.run(run())


@pytest.mark.parametrize("model", ["causal", "worded-pair"])
def test_explanations_are_deciders_and_are_neither_counted_nor_logged(serve, models, model, tmp_path):
    why = ALL | {"x_explain": True}
    states = [EASY, HARD, "red 4111", TEXTS[4], {"size": "large", "colour": ["red", 3]}]
    expected = Decider.load(models / model).decide_many([why | {"state": state} for state in states])
    log = DecisionLog.create(str(tmp_path / "decisions"), {})

    def list_spans(responses):
        return [answer["x_explanation"] for response in responses for answer in response["answers"].values()]

    async def run():
        async with serve(model, decisions={"location": str(log.root)}) as endpoint:
            _, batch, headers = await endpoint.post(BATCH, why | {"states": states})
            assert_alike(list_spans(batch["results"]), list_spans(expected))
            assert "explain;dur=" in headers["server-timing"]
            tiers = ("words", "backbone", "escalated")
            assert sum(count(endpoint, "answers", model=model, tier=tier) or 0 for tier in tiers) == 15
            predicate = {"type": "predicate", "instructions": "is it round"}
            body = {"input": EASY, "questions": [predicate], "x_explain": True}
            assert "x_explanation" in (await endpoint.post("/v1/decisions", body))[1]["answers"][0]
            status, refusal, _ = await endpoint.post(BATCH, why | {"states": [EASY] * 22})
            assert status == 400 and "66 explanations" in json.dumps(refusal)

    asyncio.run(run())
    assert any(list_spans(expected)) and ("x_escalated" in json.dumps(expected)) == (model != "causal")
    lines = [line for file in log.files("decisions") for _, line in read_lines(file)]
    assert len(lines) == len(states) + 1 and "effect" not in str(lines)


def test_an_easy_request_is_answered_during_a_pass_while_hard_ones_are_refused(serve, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    async def run():
        async with serve("worded", queue_tokens=1) as endpoint:
            (loaded,) = endpoint.replicas["model-0"]._versions.held.values()
            logits = loaded.engine.logits
            monkeypatch.setattr(
                loaded.engine, "logits", lambda own: has_begun.set() or (may_end.wait() and logits(own))
            )
            try:
                held = asyncio.create_task(
                    endpoint.post(
                        SINGLE, {"state": "box", "questions": {"z": ASKED[5]["questions"]["new noul"]}}
                    )
                )
                await asyncio.to_thread(has_begun.wait)
                assert (await endpoint.post(SINGLE, ALL | {"state": HARD}))[0] == 529
                assert (await endpoint.post(BATCH, ALL | {"states": [EASY, HARD]}))[0] == 529
                status, body, headers = await endpoint.post(SINGLE, ALL | {"state": EASY})
                assert (status, body["usage"]["input_tokens"], headers["x-branchwise-replica"]) == (
                    200,
                    0,
                    "none",
                )
                assert body["answers"]["colour"]["x_model"] == "worded:words"
                assert (await endpoint.post(BATCH, ALL | {"states": [EASY] * 1024}))[0] == 200
                assert count(endpoint, "answers", model="worded", tier="words") == 3 * 1025
            finally:
                may_end.set()
            assert (await held)[0] == 200

    asyncio.run(run())


def test_a_replica_gives_the_words_answers_while_the_ingress_lacks_them(serve, models):
    expected = Decider.load(models / "worded").decide_many([ALL | {"state": state} for state in STATES])

    async def run():
        async with serve("worded") as endpoint:
            endpoint.view.words.loaded.clear()
            assert_alike((await endpoint.post(BATCH, ALL | {"states": STATES}))[1]["results"], expected)
            assert_alike((await endpoint.post(SINGLE, ALL | {"state": EASY}))[1], expected[TEXTS.index(EASY)])

    asyncio.run(run())


def test_a_batch_is_held_to_the_limits_and_each_state_counts_against_its_key(serve):
    many = {str(number): COLOUR for number in range(20)}
    refused = [
        (ALL | {"states": []}, 422, "states"),
        (ALL | {"states": [EASY, 7]}, 422, "'states', 1"),
        (ALL | {"state": EASY}, 422, "states"),
        (ALL | {"states": [EASY], "model": "other"}, 400, "Unknown model"),
        (ALL | {"states": [EASY] * 1025}, 413, "1,024 states"),
        ({"states": [EASY] * 1024, "questions": many}, 400, "20,000 questions"),
        (
            {"states": [EASY] * 1024, "questions": {"q": COLOUR | {"instructions": " " * 40_000}}},
            400,
            "32 MiB",
        ),
        (ALL | {"states": [EASY, HARD, "red " * 40_000]}, 400, "states[2]: "),
        (ALL | {"states": [f"{number}{' box' * 27_000}" for number in range(10)]}, 400, "the batch has"),
    ]

    async def run():
        async with serve("worded", key_digests=parse_keys(["free", "slow 0.01"], "")) as endpoint:
            for body, status, text in refused:
                reply = await endpoint.post(BATCH, body, "free")
                assert reply[0] == status and text in str(reply[1])
            assert (await endpoint.post(SINGLE, ALL | {"state": "red " * 40_000}, "free"))[0] == 400
            batch = ALL | {"states": [EASY] * 10, "model": None}
            replies = [await endpoint.post(BATCH, batch, key) for key in ("wrong", "slow", "slow")]
            assert [status for status, _, _ in replies] == [401, 200, 429]
            assert 900 < int(replies[2][2]["retry-after"]) <= 1000

    asyncio.run(run())


def test_each_state_is_logged_under_its_own_id_and_the_words_answer_as_the_version(serve, models, tmp_path):
    log = DecisionLog.create(str(tmp_path / "decisions"), {})

    async def run():
        async with serve("worded-pair", decisions={"location": str(log.root)}) as endpoint:
            return await endpoint.post(BATCH, ALL | {"states": [EASY, "red 4111", TEXTS[4]]})

    _, body, headers = asyncio.run(run())
    logged = {
        id: Decision.model_validate_json(line) for f in log.files("decisions") for id, line in read_lines(f)
    }
    easy, redacted, foreign = (logged.pop(result["x_request_id"]) for result in body["results"])
    assert not logged and all(result["x_logged"] for result in body["results"])
    assert (easy.state, redacted.state, headers["x-branchwise-logged"]) == (EASY, "red [card]", "true")
    assert easy.answers["colour"].answered_by == easy.model == str(models / "worded-pair")
    assert foreign.answers["colour"].answered_by == str(models / "causal")
    assert headers["x-branchwise-review"] == "colour,size,round"
    (line,) = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert (line["path"], line["states"]) == (BATCH, 3)


def test_a_shadow_with_words_is_compared_on_every_state_of_a_batch(serve, models):
    holder, tried = (Decider.load(models / name).decide_many(TEXTS) for name in ("encoder", "worded"))
    pairs = zip(holder, tried, strict=True)
    differing = sum(
        one["answers"]["colour"]["choice"] != two["answers"]["colour"]["choice"] for one, two in pairs
    )

    def add_shadow(route):
        trial = Canary(version=2, share=1, is_shadow=True)
        return replace(route, trial=trial, tried=fetch_model(models / "worded"))

    async def run():
        async with serve("encoder", add_shadow) as endpoint, asyncio.timeout(60):
            _, body, _ = await endpoint.post(BATCH, {"states": TEXTS, "x_ask": ["colour"], "model": None})
            assert {result["model"] for result in body["results"]} == {"encoder"}
            (comparison,) = endpoint.monitor.comparisons.values()
            while not comparison.questions:
                await asyncio.sleep(0.01)
            assert (comparison.questions, comparison.disagreements) == (len(TEXTS), differing)

    asyncio.run(run())
