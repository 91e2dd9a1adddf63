"""Building the Serve application and keeping it up."""

import logging
import math
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ray import serve

from branchwise import runtime
from branchwise.errors import BranchwiseError, InputError
from branchwise_serve import rollout
from branchwise_serve.ingress import Ingress
from branchwise_serve.messages import Noticeboard
from branchwise_serve.replica import Replica
from branchwise_serve.routes import Route, names_of
from branchwise_serve.settings import APP_NAME, LOOPBACK, ServeSettings

# So high that the limit in tokens is met first. Serve's default of 5 would cap every pack at five requests.
REQUESTS_A_REPLICA = 4096
WAITING_FOR_A_REPLICA = 1024
CORES_A_REPLICA = 4
CLUSTER_MAX_REPLICAS = 8
# Longer than the 30 s for which the official SDK reuses an idle connection.
KEEP_ALIVE_SECONDS = 75
DRAIN_SECONDS = 300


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
        "request_router_config": {"request_router_class": "branchwise_serve.scaling.CacheRouter"},
        "autoscaling_config": {
            "policy": {"policy_function": "branchwise_serve.scaling.by_queued_tokens"},
            "min_replicas": settings.min_replicas,
            "initial_replicas": max(1, settings.min_replicas),
            "max_replicas": most,
            "metrics_interval_s": 1,
            "look_back_period_s": 5,
            "upscale_delay_s": settings.upscale_seconds,
            "downscale_delay_s": settings.downscale_seconds,
        },
    }


def build(routes: Sequence[Route], settings: ServeSettings) -> Any:
    names_of(routes, settings.aliases)
    board, names = Noticeboard(f"{APP_NAME}-{uuid.uuid4().hex}"), sorted({route.pool for route in routes})
    rollout.post(board, routes)
    options = replica_options(len(names), settings, runtime.num_cores(), runtime.num_gpus())
    logs = {"logging_config": {"encoding": "JSON", "enable_access_log": False}}
    pools = {
        name: serve.deployment(Replica, name=name, **options, **logs).bind(name, board, settings)
        for name in names
    }
    # One, so that rate limits, metrics and rollouts need no agreement between processes.
    ingress = serve.deployment(
        Ingress,
        name="ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=4 * REQUESTS_A_REPLICA,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        **logs,
    )
    return ingress.bind(board, pools, settings)


@contextmanager
def serving(routes: Sequence[Route], port: int, settings: ServeSettings) -> Iterator[tuple[str, Any]]:
    """Yields the endpoint's URL and the ingress's handle, once it can answer. Needs a connection to Ray."""
    application = build(routes, settings)
    logging.getLogger("ray.serve").disabled = True  # in this process only; replicas keep their log files
    serve.start(
        http_options={"host": settings.host, "port": port, "keep_alive_timeout_s": KEEP_ALIVE_SECONDS},
        logging_config={"enable_access_log": False},
    )
    try:
        try:
            ingress = serve.run(application, name=APP_NAME)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise BranchwiseError(f"The endpoint did not start: {reason}") from None
        yield f"http://{f'[{settings.host}]' if ':' in settings.host else settings.host}:{port}", ingress
    finally:
        serve.delete(APP_NAME)
