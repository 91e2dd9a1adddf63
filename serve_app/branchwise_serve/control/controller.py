"""The one process that changes the routing table. No request waits for it, so losing it loses none."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from branchwise.cluster import ray_compat
from branchwise.errors import InputError
from branchwise_serve.control.keys import read_keys
from branchwise_serve.control.members import sweep
from branchwise_serve.control.rollouts import Rollouts
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import ServeSettings
from branchwise_serve.shared_state import CONTROL, Control, IngressMember, Member, SharedState

TURN_SECONDS = 0.5


class Controller:
    """Follows the registry and the key file, retires versions, and reports processes that were lost."""

    async def __init__(  # type: ignore[misc]
        self, shared_state: SharedState, pools: Mapping[str, Any], settings: ServeSettings
    ) -> None:
        ray_compat.listen_on_node_address_only()
        self._shared_state = shared_state
        self._settings = settings
        self._monitor = Monitor(settings.log)
        self._member = Member(*ray_compat.actor_name_and_node())
        shared_state.post(self._member.key, self._member)
        earlier: Control | None = shared_state.read(CONTROL)
        self._rates = earlier.rates if earlier else settings.key_digests
        self._rollouts = Rollouts(shared_state, pools, settings, self._monitor)
        self._turning = asyncio.create_task(self._keep_turning())

    async def _keep_turning(self) -> None:
        while True:
            if self._settings.keys_file:
                fault = None
                try:
                    self._rates = self._settings.key_digests | read_keys(self._settings.keys_file)
                except InputError as error:
                    fault = str(error)
                self._monitor.alert("", "keys_unreadable", fault)
            self._shared_state.post(CONTROL, Control(self._member.name, self._rates, self._monitor.watched))
            members = sweep(self._shared_state, self._rollouts.table, self._monitor)
            in_use = [member.oldest_table for member in members if isinstance(member, IngressMember)]
            self._rollouts.retire(min(in_use, default=self._rollouts.table.number))
            await asyncio.sleep(TURN_SECONDS)

    async def check_health(self) -> None:
        for task in (self._turning, *self._rollouts.tasks):
            if task.done():
                task.result()

    async def __del__(self) -> None:
        with suppress(Exception):  # one that failed leaves its post, and its successor reports it
            await self.check_health()
            self._turning.cancel()
            self._shared_state.remove(self._member.key)
