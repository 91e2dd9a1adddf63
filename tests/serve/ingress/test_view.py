"""What an ingress concludes from the other processes' entries, with a dictionary in place of Ray's store."""

import asyncio
from types import SimpleNamespace

import pytest

from branchwise_serve.control.keys import parse_keys
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress import view
from branchwise_serve.ingress.view import MAX_KEYS_AGE_SECONDS, View
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import ServeSettings
from branchwise_serve.shared_state import CONTROL, Control
from in_memory import InMemory


@pytest.fixture
def store():
    RoutingTable(()).publish(store := InMemory({}))
    store.put(CONTROL, Control("controller", parse_keys(["revoked"], ""), {}, 1.0))
    return store


@pytest.fixture
def start(store):
    async def start(name, node="a", **settings):
        own = View(InMemory(store.values, name, node), {}, ServeSettings(**settings), Monitor())
        await own.start()
        return own

    return start


def test_only_the_last_ingress_of_a_node_stops_being_ready(start):
    async def run():
        first, second, _ = await start("1"), await start("2"), await start("3", node="b")
        await first.announce_stop()
        assert first.is_ready and second.is_ready
        await second.announce_stop()
        await first._renew()
        assert not (first.is_ready or second.is_ready)

    asyncio.run(run())


def test_a_silent_controller_does_not_keep_a_revoked_key_working(start, store, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(view, "time", SimpleNamespace(monotonic=lambda: clock.now))
    (keys := tmp_path / "keys").write_text("kept\n")

    async def run():
        on_the_head = await start("1", keys_file=keys)
        spread = await start("2", keys_file=keys, spread_ingresses=True)
        assert on_the_head.keys.rates == parse_keys(["kept"], "")
        clock.now += MAX_KEYS_AGE_SECONDS + 1
        await spread._renew()
        assert spread.has_stale_keys and not on_the_head.has_stale_keys
        store.put(CONTROL, Control("its successor", on_the_head.keys.rates, {}, 2.0))
        await spread._renew()
        assert not spread.has_stale_keys and spread.keys.rates == on_the_head.keys.rates

    asyncio.run(run())
