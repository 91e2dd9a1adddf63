"""Keys, settings, scaling, routing and parsing, none of which needs a running endpoint."""

import json
import random
import re
import zlib
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from branchwise import InputError, Request
from branchwise.cluster.resources import MachineCapacity, NodeGroup
from branchwise.contract.answers import NoulAnswer, Response
from branchwise.contract.schema import validated
from branchwise.loading.resolve import fetch_model
from branchwise_serve.control.autoscaling import by_queued_tokens
from branchwise_serve.control.keys import GRACE_SECONDS, KeyFile, hash_key, parse_keys, read_keys
from branchwise_serve.ingress import auth, pace, view
from branchwise_serve.ingress.affinity import CacheRouter, affinity
from branchwise_serve.ingress.auth import Keys
from branchwise_serve.ingress.body import parse
from branchwise_serve.ingress.http import list_for_review
from branchwise_serve.ingress.pace import Pace
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.settings import ServeSettings
from calling import REQUEST


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(auth, "time", clock := SimpleNamespace(monotonic=lambda: clock.now, now=0))
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=clock.monotonic, process_time=lambda: 0))
    return clock


def make_keys(*entries):
    keys = Keys()
    keys.rates = parse_keys(entries, "")
    return keys


def test_a_key_file_gives_keys_and_limits_and_its_errors_quote_no_key(tmp_path, clock):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# billing\r\n\r\nold#1  2/s  # theirs\r\n")
    known = make_keys("fixed")
    known.rates |= read_keys(path)
    accepted = [key for key in ("fixed", "old#1", "new", "old", "") if known.identify(f"bearer {key}")]
    assert accepted == ["fixed", "old#1"]
    assert not known.identify("Basic fixed")
    limited = known.identify("Bearer old#1")
    assert [known.take_turn(limited) for _ in range(4)] == [0, 0, 0.5, 0.5]
    clock.now += 0.5
    assert known.take_turn(limited) == 0
    path.write_text("secret fast\n")
    with pytest.raises(InputError, match="line 1") as caught:
        read_keys(path)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("broken", [b"secret fast", b"secret 0", b"secret 1 2", b"secret\xff", b"secret\0"])
def test_a_broken_line_keeps_no_revoked_key_and_costs_no_other(tmp_path, broken):
    (path := tmp_path / "keys").write_text("kept\nrevoked\n")
    (file := KeyFile(path)).refresh()
    assert (file.rates, file.fault) == (parse_keys(["kept", "revoked"], ""), None)
    path.write_bytes(b"kept # Jos\xe9\n" + broken + b"\nnew 5\n")
    file.refresh()
    assert file.rates == parse_keys(["kept", "new 5"], "")
    assert "line 2" in file.fault and "secret" not in file.fault


def test_a_key_file_that_has_gone_fails_closed_after_its_grace(tmp_path, clock, monkeypatch):
    monkeypatch.setattr("branchwise_serve.control.keys.time", clock)
    (path := tmp_path / "keys").write_text("a-key\n")
    file, seen = KeyFile(path), []
    for change, seconds in ((None, 0), (path.unlink, 1), (path.mkdir, GRACE_SECONDS), (path.rmdir, 1)):
        clock.now += seconds
        if change:
            change()
        file.refresh()
        seen.append((len(file.rates), bool(file.fault)))
    assert seen == [(1, False), (1, True), (0, True), (0, True)]
    path.write_text("a-key\n")
    file.refresh()
    assert (len(file.rates), file.fault) == (1, None)


@given(st.dictionaries(st.text(min_size=1), st.sampled_from(["review", "true", None]), max_size=5))
@example({"a,b\r\nSet-Cookie: é": "review", "*": "review", '"x_action":"review"': None})
@settings(derandomize=True, max_examples=50, deadline=None)
def test_the_review_header_is_plain_ascii_and_gives_back_the_ids(actions):
    answers = {name: NoulAnswer(noul=0.5, x_action=action) for name, action in actions.items()}
    header = list_for_review(Response(model="m", answers=answers, usage={"input_tokens": 1}).model_dump())
    assert re.fullmatch(r"[\w%,.~-]*", header, re.ASCII)
    ids = [unquote(one) for one in header.split(",") if one]
    assert ids == [name for name, action in actions.items() if action == "review"]


def test_the_review_header_has_a_limit():
    answers = {"q" * 3000: NoulAnswer(noul=0.5, x_action="review")}
    assert (
        list_for_review(Response(model="m", answers=answers, usage={"input_tokens": 1}).model_dump()) == "*"
    )


@pytest.mark.parametrize("rate", [0.5, 5, 50])
@pytest.mark.parametrize("weights", [[1], [1, 1], [1, 1, 1, 1], [20, 1]], ids=str)
@pytest.mark.parametrize("demand", [0.9, 4])
def test_a_key_gets_its_rate_however_its_requests_fall_among_the_ingresses(clock, rate, weights, demand):
    rng, digest, seconds = random.Random(0), hash_key("a"), 500 / rate
    ingresses = [make_keys(f"a {rate}") for _ in weights]
    next_turn = 0
    sent = round(demand * rate * seconds)
    for due in (number / (demand * rate) for number in range(sent)):
        while next_turn <= due:
            clock.now = next_turn
            next_turn += view.TURN_SECONDS
            for keys in ingresses:
                keys.merge_totals({id(other): dict(other.spent) for other in ingresses if other is not keys})
        clock.now = due
        rng.choices(ingresses, weights)[0].take_turn(digest)
    admitted = sum(keys.spent[digest] for keys in ingresses)
    allowed = min(sent, rate * seconds)
    assert 0.95 * allowed <= admitted <= allowed + 2 * len(weights) * max(1, rate)
    assert demand > 1 or admitted == sent


def test_a_new_ingress_owes_nothing_for_the_past(clock):
    keys, digest = make_keys("a 1"), hash_key("a")
    keys.merge_totals({"old": {digest: 10**6}})
    assert keys.take_turn(digest) == 0
    keys.merge_totals({"old": {digest: 10**6 + 2}, "newer": {digest: 1}})
    assert keys.take_turn(digest) == pytest.approx(4)


def test_the_ingress_sheds_only_once_it_has_been_behind_for_a_while(clock):
    watch = Pace()

    def refusals(seconds, waited):
        found = []
        for _ in range(round(100 * seconds)):
            clock.now += 0.01
            found.append(watch.is_too_late(clock.now - waited))
        return found

    assert not any(refusals(0.4, waited=0.3) + refusals(0.01, waited=0) + refusals(0.4, waited=0.3))
    assert refusals(0.3, waited=0.3)[-1]
    clock.now += 60
    assert not any(refusals(0.1, waited=0.3) + refusals(2, waited=0.001))


def test_listening_beyond_loopback_needs_keys_or_a_flag():
    with pytest.raises(InputError, match="--allow-anonymous"):
        validated(ServeSettings, {"host": "0.0.0.0"})
    assert ServeSettings(host="0.0.0.0", allow_anonymous=True).host == "0.0.0.0"
    assert ServeSettings(host="0.0.0.0", key_digests=parse_keys(["a"], "")).has_keys


@pytest.mark.parametrize(
    ("cores", "gpus", "share", "replicas", "each"),
    [
        (2, 0, None, 1, (2, 0)),
        (16, 0, None, 4, (4, 0)),
        (16, 2, None, 2, (8, 1)),
        (16, 2, 0.25, 8, (2, 0.25)),
    ],
)
def test_replicas_divide_the_gpus_or_the_cores(cores, gpus, share, replicas, each):
    machine = MachineCapacity("serving", [NodeGroup({"CPU": cores, "GPU": gpus}, 1)], cores)
    sizing = machine.replicas(pools=1, min_count=1, max_count=None, gpus_each=share)
    assert (sizing.count, tuple(sizing.each.values())) == (replicas, each)


@pytest.mark.parametrize(
    ("loads", "was_asked", "wanted"),
    [([2.5], 1, 3), ([0.4, 0.4, 0.1], 1, 1), ([0], 0.2, 1), ([0], 0, 0), ([], 0, 2)],
)
def test_replicas_follow_the_queued_tokens(loads, was_asked, wanted):
    reported = {"load": dict(enumerate(loads)), "was_asked": {0: was_asked}}
    context = SimpleNamespace(
        aggregated_metrics=reported, current_num_replicas=2, target_num_replicas=2, total_num_requests=0
    )
    assert by_queued_tokens(context)[0] == wanted


def idle_replicas(names="abcd"):
    return dict.fromkeys(names, 0)


def test_a_prefix_returns_to_its_replica_unless_that_is_busy():
    router, replicas = CacheRouter(), idle_replicas()

    def send(prefix, finishes=True):
        chosen = router.choose(replicas, prefix, 3000)
        replicas[chosen] += 0 if finishes else 3000
        return chosen

    (home,) = {send(prefix=1) for _ in range(20)}
    assert [send(prefix=1, finishes=False) == home for _ in range(3)] == [True, True, False]
    assert home not in {send(prefix) for prefix in range(2, 50)}


def test_ingresses_agree_on_a_prefixs_home_and_a_new_replica_takes_only_its_share():
    def homes(names):
        return [CacheRouter().choose(idle_replicas(names), prefix, 100) for prefix in range(1000)]

    assert homes("abc") == homes("cab")
    moved = [new for old, new in zip(homes("abc"), homes("abcd"), strict=True) if old != new]
    assert set(moved) == {"d"} and 200 < len(moved) < 300


def test_affinity_is_the_same_in_every_process(backbone):
    model = SimpleNamespace(uri="models:/a/1", manifest=fetch_model(f"base:{backbone}").manifest)
    assert affinity(model, Request(**REQUEST)) == zlib.crc32(b"models:/a/1 the box large blue round")


WORDS = st.sampled_from(
    ["model", "state", "questions", "type", "criteria", "instructions", "choice", "score", "noul", "\ud800"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.binary()
    | st.builds(
        lambda s, q: json.dumps({"model": "m", "state": s, "questions": {"q": q}}).encode(), VALUES, VALUES
    ),
    st.sampled_from(["identity", "identity", "gzip", "zstd"]),
)
def test_any_body_is_a_request_or_a_4xx(body, encoding):
    try:
        assert parse(body, encoding)[0].questions
    except Refusal as refusal:
        assert refusal.response().status_code in (400, 422)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"[" * 10**7, 422),
        (b'{"a":' * 10**6, 422),
        (b"[" + b"[]," * 10**7 + b"0]", 400),
        (b"[" + (b"[" * 900 + b"]" * 900 + b",") * 10**4 + b"0]", 400),
        (json.dumps({"model": "m", "state": "", "questions": dict.fromkeys(range(10**5), 1)}).encode(), 400),
    ],
    ids=["deep lists", "deep objects", "wide", "wide and deep", "questions"],
)
def test_a_monstrous_body_is_refused_in_little_memory(body, status):
    import tracemalloc

    tracemalloc.start()
    with pytest.raises(Refusal) as caught:
        parse(body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (caught.value.status, peak < 64 * 2**20) == (status, True)


def test_of_thousands_of_faulty_questions_only_the_first_is_described():
    questions = {
        f"q{number}": {"type": "noul", "instructions": "ok?" * (number < 7)} for number in range(5000)
    }
    with pytest.raises(Refusal) as caught:
        parse(json.dumps(REQUEST | {"questions": questions}).encode())
    (fault,) = json.loads(caught.value.response().body)["detail"]
    assert fault["loc"][:3] == ["body", "questions", "q7"]
