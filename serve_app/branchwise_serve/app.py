"""Building the Serve application and keeping it up."""

import json
import logging
import re
import secrets
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import serve

from branchwise.cluster import ray_compat
from branchwise.cluster.ray_compat import ON_THE_HEAD
from branchwise.cluster.resources import Capacity, Resources, Sizing, wait_until
from branchwise.cluster.session import Cluster, RemoteCluster
from branchwise.contract.answers import Response
from branchwise.contract.schema import validated
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.decision_log import DecisionLog
from branchwise.storage.location import Location
from branchwise_serve.client.http import call
from branchwise_serve.control import deploys
from branchwise_serve.control.controller import Controller
from branchwise_serve.control.keys import parse_keys
from branchwise_serve.control.routes import Route, first_routes, names_of, pools_of
from branchwise_serve.control.table import RoutingTable
from branchwise_serve.ingress.ingress import Ingress
from branchwise_serve.observability.figures import Past
from branchwise_serve.ports import claimable_port, reserved
from branchwise_serve.replica.replica import Replica
from branchwise_serve.settings import APP_NAME, ServeSettings
from branchwise_serve.shared_state import PAST, SharedState

# Serve's default of 5 would hold back the requests that come through its proxy.
REQUESTS_AN_INGRESS = 16_384
CORES_AN_INGRESS = 4
MAX_INGRESSES = 8
DRAIN_SECONDS = 300
READY_SECONDS = 60
# Serve gives up on a process after three checks in a row fail.
_HEALTH_CHECKS = {"health_check_period_s": 2, "health_check_timeout_s": 10}
_LOGS = {"logging_config": {"encoding": "JSON", "enable_access_log": False}}
# Nothing of ours blocks its loop, so Serve need not pass each request between threads.
_ONE_LOOP = {
    "env_vars": {
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    }
}

logger = logging.getLogger(__name__)


def _autoscaling(fewest: int, most: int, settings: ServeSettings) -> dict[str, Any]:
    return {
        "policy": {"policy_function": "branchwise_serve.control.autoscaling.by_load"},
        "min_replicas": fewest,
        "initial_replicas": max(1, fewest),
        "max_replicas": most,
        "metrics_interval_s": 0.5,
        "look_back_period_s": 2,
        "upscale_delay_s": settings.upscale_seconds,
        "downscale_delay_s": settings.downscale_seconds,
    }


def replica_options(replicas: Sizing, placement: Resources, settings: ServeSettings) -> dict[str, Any]:
    return {
        "ray_actor_options": {
            "num_cpus": replicas.each["CPU"],
            "num_gpus": replicas.each["GPU"],
            "resources": placement,
            "runtime_env": _ONE_LOOP,
        },
        "max_ongoing_requests": 100,
        "max_constructor_retry_count": 3,
        **_HEALTH_CHECKS,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "autoscaling_config": _autoscaling(settings.min_replicas, replicas.count, settings),
    }


def ingress_options(placement: Resources, settings: ServeSettings) -> dict[str, Any]:
    """Unless they are spread, ingresses are on the head, whose address lasts as long as the cluster."""
    room = MAX_INGRESSES if settings.spread_ingresses else ray_compat.machine_cores() // CORES_AN_INGRESS
    most = settings.max_ingresses or max(settings.min_ingresses, min(MAX_INGRESSES, room))
    resources = placement if settings.spread_ingresses else ON_THE_HEAD
    return {
        "ray_actor_options": {"num_cpus": 0, "resources": resources, "runtime_env": _ONE_LOOP},
        "max_ongoing_requests": REQUESTS_AN_INGRESS,
        "max_constructor_retry_count": 3,
        **_HEALTH_CHECKS,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        # Shorter than a replica's, so that in a stop it takes no request that no replica would answer.
        "graceful_shutdown_wait_loop_s": 0.1,
        "autoscaling_config": _autoscaling(settings.min_ingresses, most, settings),
    }


def build(routes: Sequence[Route], settings: ServeSettings, cluster: Cluster, name: str | None) -> Any:
    """Returns the Serve application. Given its name, it first makes sure of room for the replicas."""
    names_of(routes, settings.aliases)
    if given := settings.decisions:
        log = DecisionLog.create(given.location, given.redact, given.days)
        for _, model, _ in (held for route in routes for held in route.held_by_pool()):
            log.learn_patterns(model.redaction)
        redact = log.manifest().redact
        settings = settings.model_copy(update={"decisions": given.model_copy(update={"redact": redact})})
    shared_state = SharedState(f"{APP_NAME}-{uuid.uuid4().hex}")
    names = pools_of(routes)
    capacity = Capacity.of_cluster("serving", cluster)
    replicas = capacity.replicas(len(names), settings.min_replicas, settings.max_replicas, settings.gpus)
    if name and not cluster.is_embedded:
        # One that it replaces holds the room already.
        check = capacity.require if _is_deployed(name) else capacity.wait_for_room
        check(len(names) * max(1, settings.min_replicas), replicas.each, "The endpoint")
    if name:
        deploys.register(shared_state, name)
    RoutingTable(tuple(routes)).publish(shared_state)
    options = replica_options(replicas, capacity.placement, settings)
    pools = {
        pool: serve.deployment(Replica, name=pool, **options, **_LOGS).bind(pool, shared_state, settings)
        for pool in names
    }
    # On the head, where the key file is.
    on_the_head = {"num_cpus": 0, "resources": ON_THE_HEAD, "runtime_env": _ONE_LOOP}
    controller = serve.deployment(
        Controller, name="controller", ray_actor_options=on_the_head, **_HEALTH_CHECKS, **_LOGS
    )
    ingress = serve.deployment(
        Ingress, name="ingress", **ingress_options(capacity.placement, settings), **_LOGS
    )
    return ingress.bind(shared_state, pools, controller.bind(shared_state, pools, settings), settings)


def application(args: dict[str, Any]) -> Any:
    """Builds the application for a Serve configuration, whose worker nodes may not have started yet."""
    settings = validated(ServeSettings, {key: value for key, value in args.items() if key != "models"})
    return build(first_routes(args["models"]), settings, RemoteCluster(), None)


def _is_deployed(name: str) -> bool:
    return ray_compat.is_serve_up() and name in serve.status().applications


def _cause(name: str, error: Exception) -> str:
    """Returns why a deploy failed. Serve's error names only the deployment; its status has the traceback."""
    application = serve.status().applications.get(name)
    deployments = application.deployments.values() if application else ()
    messages = [deployment.message for deployment in deployments if deployment.status == "DEPLOY_FAILED"]
    last_line = next(filter(None, messages), str(error)).strip().splitlines()[-1]
    return re.sub(r"^branchwise\.errors\.\w+: ", "", last_line)


def _port_for(port: int, host: str, name: str) -> tuple[int, bool]:
    """Returns the endpoint's port, and whether Serve's proxy has it and passes requests on."""
    proxy = ray_compat.proxy_address()
    if proxy and proxy[0] == host and port in (0, proxy[1]) and name == APP_NAME:
        logger.warning(
            "Warning: Ray Serve's proxy has port %d, and costs each request several milliseconds. For the "
            "ingresses to listen themselves, choose another --port, or first run Ray's `serve shutdown`.",
            proxy[1],
        )
        return proxy[1], True
    earlier = deploys.PORTS.read(name) if _is_deployed(name) else None
    return earlier if earlier and port in (0, earlier) else claimable_port(port, host), False


def _wait_until_connected(ingress: Any) -> None:
    """Serve says that the replicas run a moment before an ingress has found them."""
    deadline = time.monotonic() + READY_SECONDS

    def is_connected() -> bool:
        models = ingress.status.remote().result()["models"]
        return all(model["replicas"] and model.get("escalates_to", model)["replicas"] for model in models)

    while not is_connected():
        if time.monotonic() > deadline:
            raise BranchwiseError(
                "The ingress cannot reach the replicas. Let the nodes connect to each other on any port."
            )
        time.sleep(0.1)


def deploy(
    routes: Sequence[Route], port: int, settings: ServeSettings, name: str = APP_NAME
) -> tuple[str, Any]:
    """Returns the endpoint's URL and the ingress's handle, once it can answer. Needs a connection to Ray."""
    logging.getLogger("ray.serve").disabled = True  # in this process only; replicas keep their log files
    host = settings.host
    port, is_proxied = _port_for(port, host, name)
    own_port = None if is_proxied else port
    with nullcontext() if _is_deployed(name) else reserved(port, host):
        built = build(routes, settings.model_copy(update={"port": own_port}), Cluster.current(), name)
        if not ray_compat.is_serve_up():
            serve.start(proxy_location="Disabled", logging_config={"enable_access_log": False})
        deploys.PORTS.post(name, own_port)
        try:
            ingress = serve.run(built, name=name, route_prefix="/" if is_proxied else None)
        except RuntimeError as error:
            raise BranchwiseError(f"The endpoint did not start: {_cause(name, error)}") from None
    if settings.min_replicas:
        _wait_until_connected(ingress)
    url_host = f"[{host}]" if ":" in host else host
    return f"http://{url_host}:{port}", ingress


@contextmanager
def serving(
    routes: Sequence[Route], port: int, settings: ServeSettings, name: str = APP_NAME
) -> Iterator[tuple[str, Any]]:
    """Deploys for the length of the block. A cluster's Serve is left as it was found."""
    was_up = ray_compat.is_serve_up()
    if _is_deployed(name):
        raise InputError("The cluster has an endpoint already. To replace it, add --detach.")
    try:
        url, ingress = deploy(routes, port, settings, name)
        shared_state = ingress.shared_state.remote().result()
        # While a lone ingress restarts, the port looks free.
        with reserved(urlsplit(url).port or 0, settings.host):
            yield url, ingress
        lost_nodes = _find_lost_nodes(shared_state)
    finally:
        if Cluster.current().is_alive() and ray_compat.is_serve_up():
            with suppress(TimeoutError):  # Serve waits a minute, and a drain may take longer
                serve.delete(name)
            wait_until(lambda: not _is_deployed(name), "end the requests in hand", DRAIN_SECONDS / 60)
            deploys.remove_all(name)  # where the last process could not
            if not (was_up or Cluster.current().is_embedded or serve.status().applications):
                serve.shutdown()
    if settings.decisions:
        _store_last_decisions(DecisionLog(Location(settings.decisions.location)), lost_nodes)


def _find_lost_nodes(shared_state: SharedState) -> list[str]:
    """Returns the nodes that have left the cluster, and on which an ingress ended abruptly."""
    if Cluster.current().is_embedded:
        return []
    past: Past = shared_state.read(PAST) or Past()
    living = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    return sorted({loss["node"] for loss in past.losses if loss["role"] == "ingress"} - living)


def _store_last_decisions(log: DecisionLog, lost_nodes: Sequence[str]) -> None:
    """Stores what ingresses left in this machine's journal. It fails only if a journal is out of reach."""
    try:
        log.store_journal()
    except (BranchwiseError, OSError) as error:
        logger.warning(
            "Warning: %s The last decisions are safe in %s. The next command that serves or reads the log "
            "stores them.",
            error,
            log.journal,
        )
    if lost_nodes:
        raise BranchwiseError(
            f"The cluster lost {', '.join(lost_nodes)}, and with it the journal of an ingress. Its last "
            f"decisions may be missing from {log.root}."
        )


def ask_once(model: str, request: dict[str, Any]) -> Response:
    """Serves a model for one request, beside any endpoint that the cluster has, under a key of its own."""
    key = secrets.token_hex()
    routes = first_routes([model])
    settings = ServeSettings(key_digests=parse_keys([key], ""), max_replicas=1)
    with serving(routes, 0, settings, routes[0].model.manifest.name) as (url, _):
        return validated(Response, call(f"{url}/v1/systemone", json.dumps(request), key))
