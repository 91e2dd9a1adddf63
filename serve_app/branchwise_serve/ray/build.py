"""Building the Serve application: a controller, ingresses, and a pool of replicas for each backbone."""

import uuid
from collections.abc import Sequence
from typing import Any

from ray import serve

from branchwise.cluster import ray_compat
from branchwise.cluster.ray_compat import ON_THE_HEAD, RayStore
from branchwise.cluster.resources import Capacity, Resources
from branchwise.cluster.session import Cluster
from branchwise.errors import InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise_serve.control.routes import Route, list_names, list_pools
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.observability.traces import list_trace_variables
from branchwise_serve.ray import deploys
from branchwise_serve.ray.controller import Controller
from branchwise_serve.ray.ingress import Ingress
from branchwise_serve.ray.replica import ReplicaActor
from branchwise_serve.settings import APP_NAME, ServeSettings

# Serve's default of 5 would hold back the requests that come through its proxy.
MAX_PROXIED_REQUESTS = 16_384
CORES_AN_INGRESS = 4
MAX_INGRESSES = 8
DRAIN_SECONDS = 300
_EVERY_PROCESS: dict[str, Any] = {
    "health_check_period_s": 2,  # Serve gives up on a process after three checks in a row fail
    "health_check_timeout_s": 10,
    "logging_config": {"encoding": "JSON", "enable_access_log": False},
}
_RUNTIME_ENV = {
    "env_vars": {
        # numpy's products are small here, and its idle threads would spin on the model's cores.
        "OPENBLAS_NUM_THREADS": "1",
        # Nothing of ours blocks its loop, so Serve need not pass each request between threads.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    }
}


def _configure_scaling(minimum: int, maximum: int, settings: ServeSettings) -> dict[str, Any]:
    """Returns the options that replicas and ingresses share."""
    return _EVERY_PROCESS | {
        "max_constructor_retry_count": 3,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "autoscaling_config": {
            "policy": {"policy_function": "branchwise_serve.control.autoscaling.by_queued_tokens"},
            "min_replicas": minimum,
            "initial_replicas": max(1, minimum),
            "max_replicas": maximum,
            "metrics_interval_s": 0.5,
            "look_back_period_s": 2,
            "upscale_delay_s": settings.upscale_seconds,
            "downscale_delay_s": settings.downscale_seconds,
        },
    }


def _place(resources: Resources, cpus: float = 0, gpus: float = 0) -> dict[str, Any]:
    return {"num_cpus": cpus, "num_gpus": gpus, "resources": resources, "runtime_env": _RUNTIME_ENV}


def _define_ingress(placement: Resources, settings: ServeSettings, variables: dict[str, str]) -> Any:
    """Unless they are spread, ingresses are on the head, whose address lasts as long as the cluster."""
    suited = MAX_INGRESSES if settings.spread_ingresses else ray_compat.machine_cores() // CORES_AN_INGRESS
    maximum = settings.max_ingresses or max(settings.min_ingresses, min(MAX_INGRESSES, suited))
    environment = {"runtime_env": {"env_vars": _RUNTIME_ENV["env_vars"] | variables}}
    return serve.deployment(
        Ingress,
        name="ingress",
        ray_actor_options=_place(placement if settings.spread_ingresses else ON_THE_HEAD) | environment,
        max_ongoing_requests=MAX_PROXIED_REQUESTS,
        # Shorter than a replica's, so that in a stop it takes no request that no replica would answer.
        graceful_shutdown_wait_loop_s=0.1,
        **_configure_scaling(settings.min_ingresses, maximum, settings),
    )


def build(routes: Sequence[Route], settings: ServeSettings, name: str | None = None) -> Any:
    """Returns the Serve application. Given its name, it first waits for capacity for the replicas."""
    # A Serve configuration gives no name, and its worker nodes may not have started yet.
    cluster = Cluster.current() if name else Cluster()
    # An embedded Ray inherits the command's variables, and a Serve configuration has its own.
    variables = list_trace_variables() if name and not cluster.is_embedded else {}
    if settings.tls_cert and not settings.port:
        raise InputError("TLS is served on the ingresses' own port. Add `port` to the application's `args`.")
    list_names(routes, settings.aliases)
    if given := settings.decisions:
        log = DecisionLog.create(given.location, given.redact, given.days)
        for _, model, _ in (held for route in routes for held in route.held_by_pool()):
            log.learn_patterns(model.redaction)
        redact = log.manifest().redact
        settings = settings.model_copy(update={"decisions": given.model_copy(update={"redact": redact})})
    shared_state = RayStore(f"{APP_NAME}-{uuid.uuid4().hex}")
    names = list_pools(routes)
    capacity = Capacity.of_cluster("serving", cluster)
    # A student is small, and was judged on a CPU. Any GPU is its teacher's.
    on_cpu = {route.pool for route in routes if settings.learn and capacity.usual("GPU")}
    num_pools = max(1, len(names) - len(on_cpu))
    replicas = capacity.replicas(num_pools, settings.min_replicas, settings.max_replicas, settings.gpus)
    if name and not cluster.is_embedded:
        # One that it replaces holds the capacity already.
        check = capacity.require if is_deployed(name) else capacity.wait_for_slots
        check(num_pools * max(1, settings.min_replicas), replicas.each, "The endpoint")
    if name:
        deploys.register(shared_state, name, settings.port)
    RoutingTable(tuple(routes)).publish(shared_state)
    replica = serve.deployment(
        ReplicaActor,
        ray_actor_options=_place(capacity.placement, replicas.each["CPU"], replicas.each["GPU"]),
        max_ongoing_requests=100,
        **_configure_scaling(settings.min_replicas, replicas.count, settings),
    )
    hidden = {"env_vars": _RUNTIME_ENV["env_vars"] | {"CUDA_VISIBLE_DEVICES": ""}}
    students = replica.options(ray_actor_options=_place(capacity.placement, 1) | {"runtime_env": hidden})
    pools = {
        pool: (students if pool in on_cpu else replica).options(name=pool).bind(pool, shared_state, settings)
        for pool in names
    }
    # On the head, where the key file is.
    controller = serve.deployment(
        Controller, name="controller", ray_actor_options=_place(ON_THE_HEAD), **_EVERY_PROCESS
    )
    ingress = _define_ingress(capacity.placement, settings, variables)
    return ingress.bind(shared_state, pools, controller.bind(shared_state, pools, settings), settings)


def is_deployed(name: str) -> bool:
    return ray_compat.is_serve_up() and name in serve.status().applications
