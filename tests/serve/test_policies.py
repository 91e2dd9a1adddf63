"""Keys, settings, scaling, routing and parsing, none of which needs a running endpoint."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from branchwise import InputError
from branchwise.cluster.resources import MachineCapacity, NodeGroup
from branchwise.contract.schema import validated
from branchwise_serve.control.autoscaling import by_queued_tokens
from branchwise_serve.ingress import auth
from branchwise_serve.ingress.affinity import CacheRouter
from branchwise_serve.ingress.auth import Keys, parse_keys
from branchwise_serve.ingress.body import Refusal, parse
from branchwise_serve.messages import ReplicaRequest
from branchwise_serve.settings import ServeSettings


def test_keys_rotate_and_a_broken_file_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "time", clock := SimpleNamespace(monotonic=lambda: clock.now, now=0))
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# billing\r\n\r\nold#1  2/s  # theirs\r\n")
    known = Keys(parse_keys(["fixed"], ""), path)

    def accepted():
        clock.now += 5
        return [key for key in ("fixed", "old#1", "new", "old", "") if known.identify(f"bearer {key}")]

    assert accepted() == ["fixed", "old#1"]
    assert not known.identify("Basic fixed")
    limited = known.identify("Bearer old#1")
    assert [known.wait_before(limited) for _ in range(4)] == [0, 0, 0.5, 0.5]
    clock.now += 0.5
    assert known.wait_before(limited) == 0
    path.write_text("new\n")
    assert accepted() == ["fixed", "new"]
    path.write_text("secret fast\n")
    assert accepted() == ["fixed", "new"]
    assert "line 1" in known.fault and "secret" not in known.fault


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
    sizing = machine.replicas(pools=1, fewest=1, most=None, gpus_each=share)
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


def test_a_prefix_returns_to_its_replica_unless_that_is_busy():
    router, replicas = CacheRouter.__new__(CacheRouter), [SimpleNamespace(replica_id=name) for name in "abcd"]
    router.initialize_state()

    def send(name, prefix, finishes=True):
        metadata = SimpleNamespace(internal_request_id=name)
        pending = SimpleNamespace(
            args=[ReplicaRequest("", None, 3000, prefix)],
            metadata=metadata,
            routing_context=SimpleNamespace(),
        )
        chosen = asyncio.run(router.choose_replicas(replicas, pending))[0][0].replica_id
        router.on_request_routed(pending, chosen, None)
        if finishes:
            router.on_request_completed(chosen, name)
        return chosen

    (home,) = {send(n, prefix=1) for n in range(20)}
    assert [send(n, prefix=1, finishes=False) == home for n in range(3)] == [True, True, False]
    assert send(9, prefix=2) != home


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
