"""The one process that changes the routing table. No request waits for it, so losing it loses none."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ray import serve

from branchwise.cluster import ray_compat
from branchwise.cluster.ray_compat import RayStore
from branchwise_serve.control.keys import KeyFile
from branchwise_serve.control.learner import LearningLoop
from branchwise_serve.control.members import sweep
from branchwise_serve.control.promises import PromiseWatcher
from branchwise_serve.control.rollouts import Rollouts
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.ray import deploys
from branchwise_serve.ray.learner import run_pass
from branchwise_serve.ray.replica import prepare_pool
from branchwise_serve.settings import ServeSettings
from branchwise_serve.shared_state import CONTROL, LEARNING, Control, IngressMember, Member

TURN_SECONDS = 0.5


class Controller:
    """Follows the registry, the key file and outcomes, retires versions, and reports lost processes."""

    async def __init__(  # type: ignore[misc]
        self, shared_state: RayStore, pools: Mapping[str, Any], settings: ServeSettings
    ) -> None:
        ray_compat.listen_on_node_address_only()
        self._shared_state = shared_state
        self._settings = settings
        self._monitor = Monitor(settings.log)
        self._member = Member(*shared_state.identify())
        shared_state.put(self._member.key, self._member)
        # A Serve configuration does not tell its builder the name.
        deploys.register(shared_state, serve.get_replica_context().app_name, settings.port)
        self._key_file = KeyFile(settings.keys_file) if settings.keys_file else None
        loaders = {name: partial(prepare_pool, handle) for name, handle in pools.items()}
        self._rollouts = Rollouts(shared_state, loaders, settings, self._monitor)
        self._learner = None
        if settings.learn:
            (route,) = self._rollouts.table.routes
            start = partial(run_pass, route.model.manifest.name, settings.learn)
            self._learner = await asyncio.to_thread(LearningLoop, route, settings, self._monitor, start)
            await self._learner.turn(route)  # no ingress starts before it has heard of every breach
        self._tasks = [asyncio.create_task(self._keep_turning()), *self._rollouts.tasks]
        if self._learner:
            turning = self._learner.keep_turning(lambda: self._rollouts.table.routes[0])
            self._tasks.append(asyncio.create_task(turning))
        if settings.decisions:
            watcher = PromiseWatcher(settings.decisions, self._monitor)
            self._tasks.append(
                asyncio.create_task(watcher.keep_checking(lambda: self._rollouts.table.routes))
            )

    async def _keep_turning(self) -> None:
        while True:
            rates = self._settings.key_digests
            if key_file := self._key_file:
                key_file.refresh()
                rates = rates | key_file.rates
                self._monitor.alert("", "keys_unreadable", key_file.fault)
            breaches = {}
            if learner := self._learner:
                breaches = {
                    question.key: question.breaches
                    for question in learner.status.questions
                    if question.breaches
                }
                self._shared_state.put(LEARNING, learner.status)
            self._shared_state.put(
                CONTROL, Control(self._member.name, rates, self._monitor.watched, time.time(), breaches)
            )
            deploys.remove_replaced(self._shared_state)
            members = sweep(self._shared_state, self._rollouts.table, self._monitor)
            in_use = [member.oldest_table for member in members if isinstance(member, IngressMember)]
            self._rollouts.retire(min(in_use, default=self._rollouts.table.number))
            await asyncio.sleep(TURN_SECONDS)

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        with suppress(Exception):  # one that failed leaves its entry, and its successor reports it
            await self.check_health()
            for task in self._tasks:
                task.cancel()
            self._shared_state.remove(self._member.key)
            await asyncio.to_thread(deploys.remove_if_deleted, self._shared_state)
