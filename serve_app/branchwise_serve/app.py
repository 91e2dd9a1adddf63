"""Building the Serve application and keeping it up."""

import json
import logging
import re
import secrets
import socket
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ray import serve

from branchwise.cluster import ray_compat
from branchwise.cluster.ray_compat import ON_THE_HEAD
from branchwise.cluster.resources import Capacity, Resources, Sizing, wait_until
from branchwise.cluster.session import Cluster, RemoteCluster
from branchwise.contract.answers import Response
from branchwise.contract.schema import validated
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise_serve.client.http import call
from branchwise_serve.control import controller
from branchwise_serve.control.routes import Route, first_routes, names_of
from branchwise_serve.ingress.auth import parse_keys
from branchwise_serve.ingress.http import Ingress
from branchwise_serve.messages import LOST_DECISIONS, SharedState
from branchwise_serve.replica.replica import Replica
from branchwise_serve.settings import APP_NAME, LOOPBACK, ServeSettings, http_options

# So high that the limit in tokens is met first. Serve's default of 5 would cap every pack at five requests.
REQUESTS_A_REPLICA = 4096
WAITING_FOR_A_REPLICA = 1024
DRAIN_SECONDS = 300
# Nothing of ours blocks its loop, so Serve need not pass each request between threads.
_ONE_LOOP = {
    "env_vars": {
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    }
}


def claimable_port(port: int, host: str = LOOPBACK) -> int:
    """Returns `port` if it is free, or any free one for 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
        ) from error


def replica_options(replicas: Sizing, placement: Resources, settings: ServeSettings) -> dict[str, Any]:
    return {
        "ray_actor_options": {
            "num_cpus": replicas.each["CPU"],
            "num_gpus": replicas.each["GPU"],
            "resources": placement,
            "runtime_env": _ONE_LOOP,
        },
        "max_ongoing_requests": REQUESTS_A_REPLICA,
        "max_queued_requests": WAITING_FOR_A_REPLICA,
        "max_constructor_retry_count": 3,
        "health_check_period_s": 2,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "request_router_config": {"request_router_class": "branchwise_serve.ingress.affinity.CacheRouter"},
        "autoscaling_config": {
            "policy": {"policy_function": "branchwise_serve.control.autoscaling.by_queued_tokens"},
            "min_replicas": settings.min_replicas,
            "initial_replicas": max(1, settings.min_replicas),
            "max_replicas": replicas.count,
            "metrics_interval_s": 1,
            "look_back_period_s": 5,
            "upscale_delay_s": settings.upscale_seconds,
            "downscale_delay_s": settings.downscale_seconds,
        },
    }


def build(routes: Sequence[Route], settings: ServeSettings, cluster: Cluster, name: str | None) -> Any:
    """Returns the Serve application. Given its name, it first makes sure of room for the replicas."""
    names_of(routes, settings.aliases)
    if given := settings.decisions:
        redact = DecisionLog.create(given.location, given.redact, given.days).manifest().redact
        settings = settings.model_copy(update={"decisions": given.model_copy(update={"redact": redact})})
    shared_state = SharedState(f"{APP_NAME}-{uuid.uuid4().hex}")
    names = sorted({route.pool for route in routes})
    controller.publish(shared_state, routes)
    capacity = Capacity.of_cluster("serving", cluster)
    replicas = capacity.replicas(len(names), settings.min_replicas, settings.max_replicas, settings.gpus)
    if name and not cluster.is_embedded:
        # One that it replaces holds the room already.
        check = capacity.require if _is_deployed(name) else capacity.wait_for_room
        check(len(names) * max(1, settings.min_replicas), replicas.each, "The endpoint")
    options = replica_options(replicas, capacity.placement, settings)
    logs = {"logging_config": {"encoding": "JSON", "enable_access_log": False}}
    pools = {
        pool: serve.deployment(Replica, name=pool, **options, **logs).bind(pool, shared_state, settings)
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
    return ingress.bind(shared_state, pools, settings)


def application(args: dict[str, Any]) -> Any:
    """Builds the application for a Serve configuration, whose worker nodes may not have started yet."""
    settings = validated(ServeSettings, {key: value for key, value in args.items() if key != "models"})
    return build(first_routes(args["models"]), settings, RemoteCluster(), None)


def _is_deployed(name: str) -> bool:
    return bool(ray_compat.serve_address()) and name in serve.status().applications


def _cause(name: str, error: Exception) -> str:
    """Returns why a deploy failed. Serve's error names only the deployment; its status has the traceback."""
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
    host = settings.host
    prefix = "" if name == APP_NAME else f"/{name}"
    fixed = ray_compat.serve_address()
    if fixed is None:
        port = claimable_port(port, host)
    elif fixed[0] == host and port in (0, fixed[1]):
        port = fixed[1]
    else:
        raise InputError(
            f"The cluster's Serve listens on {fixed[0]}, port {fixed[1]}. Give that --host and --port, or "
            "first run Ray's `serve shutdown`."
        )
    built = build(routes, settings, Cluster.current(), name)
    serve.start(
        proxy_location="HeadOnly",
        http_options=http_options(host, port),
        logging_config={"enable_access_log": False},
    )
    try:
        ingress = serve.run(built, name=name, route_prefix=prefix or "/")
    except RuntimeError as error:
        raise BranchwiseError(f"The endpoint did not start: {_cause(name, error)}") from None
    url_host = f"[{host}]" if ":" in host else host
    return f"http://{url_host}:{port}{prefix}", ingress


@contextmanager
def serving(
    routes: Sequence[Route], port: int, settings: ServeSettings, name: str = APP_NAME
) -> Iterator[tuple[str, Any]]:
    """Deploys for the length of the block. A cluster's Serve is left as it was found."""
    was_up = ray_compat.serve_address() is not None
    if _is_deployed(name):
        raise InputError("The cluster has an endpoint already. To replace it, add --detach.")
    try:
        url, ingress = deploy(routes, port, settings, name)
        shared_state = ingress.shared_state.remote().result() if settings.decisions else None
        yield url, ingress
    finally:
        if Cluster.current().is_alive() and ray_compat.serve_address():
            with suppress(TimeoutError):  # Serve waits a minute, and a drain may take longer
                serve.delete(name)
            wait_until(lambda: not _is_deployed(name), "end the requests in hand", DRAIN_SECONDS / 60)
            if not (was_up or Cluster.current().is_embedded or serve.status().applications):
                serve.shutdown()
    if shared_state and settings.decisions:
        _require_all_stored(shared_state, settings.decisions.location)


def _require_all_stored(shared_state: SharedState, log: str) -> None:
    lost = shared_state.read(LOST_DECISIONS) if Cluster.current().is_alive() else None
    if lost is None:
        raise BranchwiseError(
            f"The endpoint ended abruptly, so its last decisions may be missing from {log}."
        )
    if lost:
        raise BranchwiseError(
            f"{lost:,} decisions that were acknowledged as logged could not be stored in {log}. "
            "The endpoint's log has the cause."
        )


def ask_once(model: str, request: dict[str, Any]) -> Response:
    """Serves a model for one request, beside any endpoint that the cluster has, under a key of its own."""
    host, port = ray_compat.serve_address() or (LOOPBACK, 0)
    key = secrets.token_hex()
    routes = first_routes([model])
    settings = ServeSettings(host=host, key_digests=parse_keys([key], ""), max_replicas=1)
    with serving(routes, port, settings, routes[0].model.manifest.name) as (url, _):
        return validated(Response, call(f"{url}/v1/systemone", json.dumps(request), key))
