"""What a cluster has or can grow to, whether some work can ever be scheduled on it, and how to size it."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ray
import yaml
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from branchwise.cluster import session
from branchwise.cluster.session import Cluster
from branchwise.errors import BranchwiseError, InputError

GROUPS_VARIABLE = "BRANCHWISE_NODE_GROUPS"
# Where Ray's launcher leaves cluster.yaml on the head.
LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"
WAIT_MINUTES = 30
NOTE_SECONDS = 120
POLL_SECONDS = 0.2
DEFAULT_CPU_WORKERS = 2
CORES_AN_ACTOR = 4
CLUSTER_MAX_REPLICAS = 8

Role = Literal["training", "serving"]
Resources = Mapping[str, float]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeGroup:
    """Some nodes of one kind: what each has, and how many there are or may be."""

    resources: Resources
    count: int

    def without_gpus(self) -> "NodeGroup":
        return NodeGroup(
            {name: amount for name, amount in self.resources.items() if name != "GPU"}, self.count
        )


@dataclass(frozen=True)
class Sizing:
    """How many processes some work gets, and what each asks for."""

    count: int
    each: dict[str, float]


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _launchable() -> list[NodeGroup]:
    path = Path(LAUNCHER_CONFIG).expanduser()
    try:
        if given := os.environ.get(GROUPS_VARIABLE):
            config = {"available_node_types": yaml.safe_load(given)}
        else:
            config = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
        max_workers = config.get("max_workers", 10**6)
        groups = []
        for name, kind in config.get("available_node_types", {}).items():
            resources = {key: float(amount) for key, amount in kind["resources"].items()}
            is_head = name == config.get("head_node_type")
            count = 1 if is_head else min(max_workers, int(kind.get("max_workers", max_workers)))
            groups.append(NodeGroup(resources, count))
        return groups
    except (AttributeError, KeyError, TypeError, ValueError, yaml.YAMLError):
        raise InputError(
            f"{GROUPS_VARIABLE if given else path} does not list node groups. Write each as in "
            "{a100: {resources: {CPU: 48, GPU: 4}, max_workers: 2}}."
        ) from None


def count_capacity(groups: list[NodeGroup], per_worker: Resources) -> int:
    needs = [(name, amount) for name, amount in per_worker.items() if amount]
    return sum(
        group.count * min(math.floor(group.resources.get(name, 0) / amount + 1e-9) for name, amount in needs)
        for group in groups
    )


def _describe(per_worker: Resources) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in per_worker.items() if amount)


def wait_until(is_done: Callable[[], bool], to_do: str, minutes: float, mend: str = "") -> None:
    started = time.monotonic()
    noted = started
    while not is_done():
        if time.monotonic() > started + 60 * minutes:
            raise BranchwiseError(
                f"The cluster did not {to_do} in {minutes:g} minutes: nodes are missing or busy. "
                f"See `ray status`.{mend}"
            )
        if time.monotonic() > noted + NOTE_SECONDS:
            noted = time.monotonic()
            logger.info("Still waiting for the cluster to %s", to_do)
        time.sleep(POLL_SECONDS)


class Capacity:
    """The resources of the nodes that take a role's work: those with a resource of its name, or else all."""

    def __init__(self, role: Role, live: list[NodeGroup], launchable: list[NodeGroup]) -> None:
        is_reserved = any(role in group.resources for group in live + launchable)
        self.placement: dict[str, float] = {role: 0.001} if is_reserved else {}
        self._live = [group for group in live if not is_reserved or role in group.resources]
        self._launchable = [group for group in launchable if not is_reserved or role in group.resources]
        self._possible = [group.resources for group in self._live + self._launchable if group.count]
        self._cores = self.usual("CPU")

    @staticmethod
    def of_cluster(role: Role, cluster: Cluster | None = None) -> "Capacity":
        cluster = cluster or Cluster.current()
        live = [NodeGroup(node["Resources"], 1) for node in live_nodes()]
        launchable = [] if cluster.is_embedded else _launchable()
        cores = cluster.cores() if cluster.is_embedded else 0
        if session.is_in_the_background():  # the GPUs are the endpoint's
            live, launchable = ([group.without_gpus() for group in groups] for groups in (live, launchable))
            cores = 1
        return MachineCapacity(role, live, cores) if cluster.is_embedded else Capacity(role, live, launchable)

    def largest(self, resource: str) -> int:
        """Returns the most of a resource that one node has."""
        return int(max((node.get(resource, 0) for node in self._possible), default=0))

    def usual(self, resource: str) -> int:
        """Returns how much of a resource there is now or, after scaling to zero, what one node brings."""
        live = int(sum(group.resources.get(resource, 0) for group in self._live))
        return live or self.largest(resource)

    def count_slots(self, per_worker: Resources) -> int:
        return max(count_capacity(self._live, per_worker), count_capacity(self._launchable, per_worker))

    def require(self, count: int, per_worker: Resources, asker: str) -> None:
        capacity = self.count_slots(per_worker)
        if capacity < count:
            needs = _describe(per_worker)
            when = " at its largest" if self._launchable else ""
            raise InputError(
                f"{asker} can never be scheduled: it asks for {count} x {needs}, and the cluster has room "
                f"for {capacity}{when}. Ask for less, or add nodes."
            )

    def wait_for_slots(self, count: int, per_worker: Resources, asker: str) -> None:
        """Waits for room, and makes an autoscaler add the nodes. Ray would wait for ever, and say nothing."""
        self.require(count, per_worker, asker)
        bundle = {name: amount for name, amount in per_worker.items() if amount} | self.placement
        group = placement_group([bundle] * count)
        try:
            to_do = f"make room for {count} x {_describe(per_worker)}"
            wait_until(lambda: group.wait(0.1), to_do, WAIT_MINUTES)
        finally:
            remove_placement_group(group)

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs work that loads a model, which the driver's node must not, in a process that ends with it."""
        each = {"CPU": self._cores_for_each(1), "GPU": min(1, self.largest("GPU"))}
        self.wait_for_slots(1, each, "Loading the model")
        task = ray.remote(max_calls=1, num_cpus=each["CPU"], num_gpus=each["GPU"], resources=self.placement)
        return ray.get(task(_on_its_device).remote(work, *arguments))

    def workers(self, wanted: int | None, must_fit: bool = False) -> Sizing:
        """Sizes training workers: one a GPU. On CPU, two processes outrun one with twice the threads."""
        gpus = self.usual("GPU")
        count = wanted or gpus or min(DEFAULT_CPU_WORKERS, max(1, self._cores))
        # Beside a GPU, the cores run an offloaded optimizer.
        per_worker = {"CPU": float(self._cores_for_each(count))}
        if gpus:
            per_worker["GPU"] = 1
        if must_fit:
            self.require(count, per_worker, "train.workers")
        return Sizing(count, per_worker | self.placement)

    def scoring_actors(self, wanted: int | None) -> tuple[int, Sizing]:
        """Returns the fewest actors to start with, and the most. Other work may hold some of the nodes."""
        count = wanted or self._usual_actors()
        # One core is left to the readers.
        cores = min(CORES_AN_ACTOR, max(0, self._cores - 1) // count)
        return wanted or 1, Sizing(count, self._actor(cores))

    def replicas(self, pools: int, min_count: int, max_count: int | None, gpus_each: float | None) -> Sizing:
        """Sizes each pool at its largest. A replica takes a GPU, or its share of one, if there are any."""
        gpus_each = gpus_each or min(1, self.usual("GPU"))
        cores = 1 if gpus_each else min(CORES_AN_ACTOR, max(1, self.largest("CPU")))
        return Sizing(max_count or max(min_count, CLUSTER_MAX_REPLICAS), {"CPU": cores, "GPU": gpus_each})

    def _cores_for_each(self, count: int) -> int:
        """Returns the fewest cores that a GPU has on any node. Ray gives a task that many threads."""
        shares = [node.get("CPU", 0) // node["GPU"] for node in self._possible if node.get("GPU")]
        return max(1, int(min(shares, default=1)))

    def _usual_actors(self) -> int:
        return self.usual("GPU") or max(1, min(2, self._cores), self._cores // CORES_AN_ACTOR)

    def _actor(self, cores: int) -> dict[str, float]:
        return {"CPU": 1, "GPU": 1} if self.usual("GPU") else {"CPU": cores or 0.5, "GPU": 0}


class MachineCapacity(Capacity):
    """An embedded Ray's capacity. It cannot grow, and the processes of one piece of work divide its cores."""

    def __init__(self, role: Role, live: list[NodeGroup], cores: int) -> None:
        super().__init__(role, live, [])
        self._cores = cores

    def require(self, count: int, per_worker: Resources, asker: str) -> None:
        capacity = self.count_slots(per_worker)
        if count > capacity:
            raise InputError(f"{asker} is {count}, and this machine has room for {capacity}. Lower it.")

    def wait_for_slots(self, count: int, per_worker: Resources, asker: str) -> None:
        self.require(count, per_worker, asker)

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Runs it here, which saves importing torch again. On a GPU only a process's end frees everything."""
        return super().run(work, *arguments) if self.largest("GPU") else work(*arguments)

    def scoring_actors(self, wanted: int | None) -> tuple[int, Sizing]:
        count = wanted or self._usual_actors()
        capacity = self.usual("GPU") or self._cores
        if count > capacity:
            raise InputError(f"--actors is {count}, and this machine has room for {capacity}. Lower it.")
        return count, Sizing(count, self._actor(self._cores // count))

    def replicas(self, pools: int, min_count: int, max_count: int | None, gpus_each: float | None) -> Sizing:
        gpus = self.usual("GPU")
        gpus_each = gpus_each or min(1, gpus)
        slots = gpus * math.floor(1 / gpus_each + 1e-9) if gpus_each else self._cores // CORES_AN_ACTOR
        if gpus_each and pools * max(1, min_count) > slots:
            raise InputError(
                f"This machine's {gpus} GPUs have room for {slots} replicas. Lower --gpus or --min-replicas."
            )
        max_count = max_count or max(1, min_count, slots // pools)
        cores = self._cores / (max_count * pools)
        return Sizing(max_count, {"CPU": int(cores) or math.floor(100 * cores) / 100, "GPU": gpus_each})

    def _cores_for_each(self, count: int) -> int:
        return max(1, self._cores // count)


def _on_its_device(work: Callable[..., Any], *arguments: Any) -> Any:
    require_assigned_gpu()
    return work(*arguments)


def require_assigned_gpu() -> None:
    """Checks that a task's or an actor's GPU works. Without CUDA it would quietly take the CPU."""
    from branchwise.model.compute import start_cuda

    if not ray.get_gpu_ids() or session.has_logical_gpus():
        return
    try:
        start_cuda()
    except BranchwiseError as error:
        raise BranchwiseError(
            f"Ray assigned a GPU on {ray.util.get_node_ip_address()}. {error} To use the CPU, set "
            "CUDA_VISIBLE_DEVICES to nothing where Ray starts."
        ) from None


def on_node(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def beside_the_driver() -> dict[str, Any]:
    return on_node(ray.get_runtime_context().get_node_id())
