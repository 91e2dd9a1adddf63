"""Building the Serve application and keeping it up."""

import logging
import math
import re
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from branchwise import runtime
from branchwise.capacity import ON_THE_HEAD, Capacity, wait_until
from branchwise.contract.content import validated
from branchwise.decisions.log import DecisionLog
from branchwise.errors import BranchwiseError, InputError
from branchwise_serve import rollout
from branchwise_serve.ingress import Ingress
from branchwise_serve.messages import LOST_DECISIONS, Noticeboard
from branchwise_serve.replica import Replica
from branchwise_serve.routes import Route, first_routes, names_of
from branchwise_serve.settings import APP_NAME, LOOPBACK, ServeSettings, http_options

# So high that the limit in tokens is met first. Serve's default of 5 would cap every pack at five requests.
REQUESTS_A_REPLICA = 4096
WAITING_FOR_A_REPLICA = 1024
CORES_A_REPLICA = 4
CLUSTER_MAX_REPLICAS = 8
DRAIN_SECONDS = 300
# Nothing of ours blocks its loop, so Serve need not pass each request between threads.
_ONE_LOOP = {
    "env_vars": {
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    }
}


def claimable_port(port: int, host: str = LOOPBACK) -> int:
    """`port` if it is free, or any free one for 0."""
    try:
        with socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
        ) from error


def replica_options(num_pools: int, settings: ServeSettings, cores: int, gpus: int) -> dict[str, Any]:
    """A replica takes a GPU or its share of one, if there are any. On one machine they divide its cores."""
    own_gpus, most = settings.gpus or min(1, gpus), settings.max_replicas
    if runtime.is_embedded():
        room = gpus * math.floor(1 / own_gpus + 1e-9) if own_gpus else math.inf
        if num_pools * max(1, settings.min_replicas) > room:
            raise InputError(
                f"This machine's {gpus} GPUs have room for {room} replicas. Lower --gpus or --min-replicas."
            )
        most = most or max(
            1, settings.min_replicas, int(room if own_gpus else cores // CORES_A_REPLICA) // num_pools
        )
        cpus = cores / (most * num_pools)
    else:
        most = most or max(settings.min_replicas, CLUSTER_MAX_REPLICAS)
        cpus = 1 if own_gpus else min(CORES_A_REPLICA, max(1, cores))
    return {
        "ray_actor_options": {"num_cpus": int(cpus) or math.floor(100 * cpus) / 100, "num_gpus": own_gpus},
        "max_ongoing_requests": REQUESTS_A_REPLICA,
        "max_queued_requests": WAITING_FOR_A_REPLICA,
        "max_constructor_retry_count": 3,
        "health_check_period_s": 2,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "request_router_config": {"request_router_class": "branchwise_serve.affinity.CacheRouter"},
        "autoscaling_config": {
            "policy": {"policy_function": "branchwise_serve.autoscaling.by_queued_tokens"},
            "min_replicas": settings.min_replicas,
            "initial_replicas": max(1, settings.min_replicas),
            "max_replicas": most,
            "metrics_interval_s": 1,
            "look_back_period_s": 5,
            "upscale_delay_s": settings.upscale_seconds,
            "downscale_delay_s": settings.downscale_seconds,
        },
    }


def build(routes: Sequence[Route], settings: ServeSettings, name: str | None = APP_NAME) -> Any:
    """Given the application's name, it first makes sure of room for the replicas."""
    names_of(routes, settings.aliases)
    if given := settings.decisions:
        redact = DecisionLog.create(given.location, given.redact, given.days).manifest().redact
        settings = settings.model_copy(update={"decisions": given.model_copy(update={"redact": redact})})
    board, names = Noticeboard(f"{APP_NAME}-{uuid.uuid4().hex}"), sorted({route.pool for route in routes})
    rollout.post(board, routes)
    capacity = Capacity.of_cluster("serving")
    cores = runtime.num_cores() if runtime.is_embedded() else capacity.largest("CPU")
    options = replica_options(len(names), settings, cores, capacity.usual("GPU"))
    actor = options["ray_actor_options"]
    if name and not runtime.is_embedded():
        each = {"CPU": actor["num_cpus"], "GPU": actor["num_gpus"]}
        # One that it replaces holds the room already.
        check = capacity.require if _is_deployed(name) else capacity.wait_for_room
        check(len(names) * max(1, settings.min_replicas), each, "The endpoint")
    actor |= {"resources": capacity.placement, "runtime_env": _ONE_LOOP}
    logs = {"logging_config": {"encoding": "JSON", "enable_access_log": False}}
    pools = {
        pool: serve.deployment(Replica, name=pool, **options, **logs).bind(pool, board, settings)
        for pool in names
    }
    # One, so that rate limits, metrics and rollouts need no agreement between processes. It is on the head,
    # so that no call is lost with a worker node.
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        ray_actor_options={"num_cpus": 0, "resources": ON_THE_HEAD, "runtime_env": _ONE_LOOP},
        max_ongoing_requests=4 * REQUESTS_A_REPLICA,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        **logs,
    )
    return ingress.bind(board, pools, settings)


def application(args: dict[str, Any]) -> Any:
    """What a Serve configuration imports. Its cluster's worker nodes may not have started yet."""
    settings = validated(ServeSettings, {key: value for key, value in args.items() if key != "models"})
    with runtime.environment(RAY_ADDRESS=ray.get_runtime_context().gcs_address):  # so it is not embedded
        return build(first_routes(args["models"]), settings, None)


def listening_at() -> tuple[str, int] | None:
    """Where the cluster's Serve does, if it has started. That is fixed until it is shut down."""
    try:
        options = _get_global_client().http_config
    except RayServeException:
        return None
    return options.host, options.port


def _is_deployed(name: str) -> bool:
    return bool(listening_at()) and name in serve.status().applications


def _cause(name: str, error: Exception) -> str:
    """Serve's own error names only the deployment. Its status has the replica's traceback."""
    application = serve.status().applications.get(name)
    deployments = application.deployments.values() if application else ()
    messages = [deployment.message for deployment in deployments if deployment.status == "DEPLOY_FAILED"]
    last_line = next(filter(None, messages), str(error)).strip().splitlines()[-1]
    return re.sub(r"^branchwise\.errors\.\w+: ", "", last_line)


def deploy(
    routes: Sequence[Route], port: int, settings: ServeSettings, name: str = APP_NAME
) -> tuple[str, Any]:
    """Returns the endpoint's URL and the ingress's handle, once it can answer. Needs a connection to Ray."""
    logging.getLogger("ray.serve").disabled = True  # in this process only; replicas keep their log files
    host, prefix = settings.host, "" if name == APP_NAME else f"/{name}"
    if (fixed := listening_at()) is None:
        port = claimable_port(port, host)
    elif fixed[0] == host and port in (0, fixed[1]):
        port = fixed[1]
    else:
        raise InputError(
            f"The cluster's Serve listens on {fixed[0]}, port {fixed[1]}. Give that --host and --port, or "
            "first run Ray's `serve shutdown`."
        )
    built = build(routes, settings, name)
    serve.start(
        proxy_location="HeadOnly",
        http_options=http_options(host, port),
        logging_config={"enable_access_log": False},
    )
    try:
        ingress = serve.run(built, name=name, route_prefix=prefix or "/")
    except RuntimeError as error:
        raise BranchwiseError(f"The endpoint did not start: {_cause(name, error)}") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{prefix}", ingress


@contextmanager
def serving(
    routes: Sequence[Route], port: int, settings: ServeSettings, name: str = APP_NAME
) -> Iterator[tuple[str, Any]]:
    """Deploys for the length of the block. A cluster's Serve is left as it was found."""
    was_up = listening_at() is not None
    if _is_deployed(name):
        raise InputError("The cluster has an endpoint already. To replace it, add --detach.")
    try:
        url, ingress = deploy(routes, port, settings, name)
        board = ingress.noticeboard.remote().result() if settings.decisions else None
        yield url, ingress
    finally:
        if runtime.is_alive() and listening_at():
            with suppress(TimeoutError):  # Serve waits a minute, and a drain may take longer
                serve.delete(name)
            wait_until(lambda: not _is_deployed(name), "end the requests in hand", DRAIN_SECONDS / 60)
            if not (was_up or runtime.is_embedded() or serve.status().applications):
                serve.shutdown()
    if board and settings.decisions:
        _require_all_stored(board, settings.decisions.location)


def _require_all_stored(board: Noticeboard, log: str) -> None:
    lost = board.read(LOST_DECISIONS) if runtime.is_alive() else None
    if lost is None:
        raise BranchwiseError(
            f"The endpoint ended abruptly, so its last decisions may be missing from {log}."
        )
    if lost:
        raise BranchwiseError(
            f"{lost:,} decisions that were acknowledged as logged could not be stored in {log}. "
            "The endpoint's log has the cause."
        )
