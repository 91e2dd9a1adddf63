"""The command that starts an endpoint."""

import asyncio
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click
import yaml

from branchwise.artifacts.ref import FolderRef, ImportedRef, parse_ref
from branchwise.cluster import session
from branchwise.cluster.session import Cluster
from branchwise.contract.schema import validated
from branchwise.errors import InputError
from branchwise.formats.takeover import DEFAULT_AGREEMENT
from branchwise.model.spec import DEFAULT_PACK_TOKENS
from branchwise.remote.address import is_url
from branchwise.storage.home import home
from branchwise.storage.location import Location, is_uri, refuse_secret
from branchwise.storage.private import make_private_folder, open_private
from branchwise_cli.commands import remote
from branchwise_cli.options import (
    PATH,
    address_option,
    json_option,
    number_option,
    precision_option,
)
from branchwise_cli.printing.basics import print_json, show
from branchwise_serve.client.http import Deployment
from branchwise_serve.control.keys import parse_keys, read_keys
from branchwise_serve.control.routes import list_names
from branchwise_serve.ingress.certificate import Certificate
from branchwise_serve.observability.traces import list_trace_variables, start_traces, warn_of_unsent_headers
from branchwise_serve.ports import claimable_port
from branchwise_serve.settings import LOOPBACK, ServeSettings, serve_config

DEFAULT_PORT = 8000
PORTS = click.IntRange(0, 65535)
KEYS_VARIABLE = "BRANCHWISE_API_KEYS"
_DEFAULTS = ServeSettings()


def _status_lines(status: dict[str, Any]) -> set[str]:
    lines = set()
    for alert in status["alerts"]:
        about = f"{alert['route']} {alert['reason']}".strip()
        lines.add(f"Alert: {about}: {alert['message']}")
    for lost in status["lost_processes"]:
        lines.add(
            f"Lost the {lost['role']} {lost['id']} on {lost['node']} at {lost['time']}. Serve replaces it."
        )
    for route in status["models"]:
        canary = f", and trying {route['canary']['model']}" if route["canary"] else ""
        is_fixed = route["name"] == route["model"]
        lines.add(
            f"{route['name']} is ready." if is_fixed else f"{route['name']} is {route['model']}{canary}."
        )
        learning = route.get("learning", {})
        if learning.get("state") == "paused":
            lines.add("After the rollback, nothing is learned until you promote a version.")
        lines |= {
            f"{each['id']!r}: {each['detail']}"
            for each in learning.get("questions", ())
            if each["stage"] in ("student", "teacher")
        }
    return lines


def stay_up(url: str, ingress: Any, settings: ServeSettings) -> None:
    """Tells of rollouts, alerts and lost processes as they come."""
    from branchwise_serve.ray.deploy import read_status

    where = f" The log is {settings.log}." if settings.log else ""
    click.echo(f"Serving at {url}. Press Ctrl-C to stop.{where}", err=True)
    if not settings.no_console:
        click.echo(f"To try it and watch it, open {url}/ in a browser.", err=True)
    shown: set[str] = set()
    with suppress(KeyboardInterrupt):
        while True:
            with suppress(Exception):  # the ingress is restarting
                lines = _status_lines(read_status(ingress, 10))
                for line in sorted(lines - shown):
                    click.echo(line, err=True)
                shown = lines
            time.sleep(3)


def log_file(given: Path | None, port: int) -> Path | None:
    """Returns the ingress's log file. On a cluster it is on another machine, and by default Ray's own."""
    if not Cluster.current().is_embedded:
        return given
    if not given:
        make_private_folder(home() / "logs")
    path = (given or home() / "logs" / f"serve-{port}.jsonl").resolve()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    open_private(path).close()
    return path


def _keys(file: Path | None) -> dict[str, Any]:
    if file and not read_keys(file):
        raise InputError(f"{file} holds no key. Write one on each line.")
    entries = os.environ.get(KEYS_VARIABLE, "").replace(",", "\n").splitlines()
    digests = parse_keys(entries, f"{KEYS_VARIABLE}, entry")
    if KEYS_VARIABLE in os.environ and not (digests or file):
        raise InputError(f"{KEYS_VARIABLE} is set, and holds no key. Fill it in, or unset it.")
    os.environ.pop(KEYS_VARIABLE, None)  # Ray's processes would inherit it
    return {"keys_file": file.absolute() if file else None, "key_digests": digests}


def _check_traces() -> None:
    """Tells here of a fault in the OTEL_ variables, since an ingress's own warning stays in Ray's logs."""
    if traces := start_traces():
        asyncio.run(traces.close())


def _check_suits_a_cluster(models: tuple[str, ...], *paths: Path | None) -> None:
    if KEYS_VARIABLE in os.environ:
        raise InputError(f"Keys are never sent to a cluster. Unset {KEYS_VARIABLE}, and give --keys FILE.")
    if not all(path.is_absolute() for path in paths if path):
        raise InputError(
            "--keys, --log, --tls-cert and --tls-key name files on the cluster. Give absolute paths."
        )
    for model in map(refuse_secret, models):
        ref = parse_ref(model)
        if isinstance(ref, FolderRef) and not (model.startswith("/") or is_uri(model)):
            raise InputError(f"The cluster cannot read {model}. Give models:/NAME@ALIAS, or a URI.")
        if isinstance(ref, ImportedRef) and not ref.source.startswith("/") and Path(ref.source).is_dir():
            raise InputError(f"The cluster cannot read {model}. Give a hub id, or an absolute path.")


def _decision_settings(options: dict[str, Any], is_for_a_cluster: bool) -> dict[str, Any] | None:
    """Returns the decision log's settings, if it has a location, and takes their flags out of `options`."""
    flags = ("decisions_share", "decisions_days", "redact", "explore", "explore_seed")
    given = {flag: value for flag in flags if (value := options.pop(flag))}
    location = options["decisions"]
    settings = {flag.removeprefix("decisions_"): value for flag, value in given.items()}
    if location is None and options["learn"]:
        return settings | {"location": ""}
    if location is None:
        if given:
            flag = next(iter(given)).replace("_", "-")
            raise InputError(f"--{flag} is for the decision log. Add --decisions DIR.")
        return None
    if not location or (is_for_a_cluster and not (is_uri(location) or location.startswith("/"))):
        raise InputError("Give --decisions a folder: for a cluster, a URI or an absolute path on its head.")
    has_nodes = is_for_a_cluster or not Cluster.current().is_embedded
    if has_nodes and options["spread_ingresses"] and not is_uri(location):
        raise InputError(
            "Every node's ingress writes the decision log. Give a URI, or file:// for a shared disk."
        )
    return settings | {"location": str(Location.at(location))}


def _learn_settings(options: dict[str, Any], models: tuple[str, ...]) -> dict[str, Any] | None:
    """Returns the student's settings, if there is to be one, and takes their flags out of `options`."""
    given = {flag: value for flag in ("agreement", "student") if (value := options.pop(flag))}
    if options["learn"]:
        return {"agreement": DEFAULT_AGREEMENT} | given
    if given:
        raise InputError(f"--{next(iter(given))} is for a student. Add --learn.")
    if any(map(is_url, models)):
        raise InputError("Another endpoint is served only for a student to learn from. Add --learn.")
    return None


def _pairs(*names: str, metavar: str, help: str) -> Any:
    def parse(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
        if not all(all(value.partition("=")) for value in values):
            raise click.BadParameter(f"write {metavar}")
        pairs = dict(value.split("=", 1) for value in values)
        if len(pairs) < len(values):
            raise click.BadParameter("a name is given twice")
        return pairs

    return click.option(*names, multiple=True, callback=parse, metavar=metavar, help=help)


def _number(name: str, kind: click.ParamType, help: str) -> Any:
    default = getattr(_DEFAULTS, name.removeprefix("--").replace("-", "_"))
    return number_option(name, kind, default, help)


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--host", default=LOOPBACK, show_default=True, help="Any other than loopback needs keys.")
@click.option("--port", type=PORTS, default=DEFAULT_PORT, show_default=True, help="0 takes any free port.")
@click.option("--tls-cert", type=PATH, help="Serve https with this certificate, and its chain, in PEM.")
@click.option("--tls-key", type=PATH, help="The certificate's private key, in PEM.")
@click.option("--keys", type=PATH, help="A file with a key on each line, and its rate limit.")
@click.option("--allow-anonymous", is_flag=True, help="Listen beyond loopback with no keys.")
@click.option(
    "--no-console", is_flag=True, help="Serve neither the console at / nor the API's page at /docs."
)
@_pairs("--alias", "aliases", metavar="NAME=MODEL", help="Another name for a model.")
@click.option(
    "--log", type=click.Path(dir_okay=False, path_type=Path), help="Default: in BRANCHWISE_HOME/logs."
)
@click.option(
    "--learn", is_flag=True, help="Log the states, and let a student take over from MODEL, or from a URL."
)
@number_option(
    "--agreement",
    click.FloatRange(0.5, 0.999),
    help=f"The share of all answers that must be MODEL's own. Default: {DEFAULT_AGREEMENT}.",
)
@click.option(
    "--student", metavar="BACKBONE", help="The student's sentence encoder. Default: as `init` would choose."
)
@click.option("--decisions", metavar="DIR", help="Log decisions, with their states, in this folder or URI.")
@click.option(
    "--decisions-share", type=click.FloatRange(0, 1, min_open=True), help="Of requests. Default: 1."
)
@click.option(
    "--decisions-days", type=click.IntRange(min=1), help="How long they are kept. Default: as before, or 90."
)
@_pairs("--redact", metavar="NAME=PATTERN", help="In the decision log, each match becomes [NAME].")
@_pairs("--explore", metavar="QUESTION=SHARE", help="That share of its actions are another plausible answer.")
@click.option("--explore-seed", type=click.IntRange(min=1), hidden=True)
@_number("--min-replicas", click.IntRange(min=0), "For each backbone. 0 scales to zero.")
@_number("--max-replicas", click.IntRange(min=1), "Default: one a GPU or 4 cores.")
@_number("--min-ingresses", click.IntRange(min=1), "The processes that take HTTP requests.")
@_number("--max-ingresses", click.IntRange(min=1), "Default: one for 4 of the head's cores, up to 8.")
@click.option("--spread-ingresses", is_flag=True, help="Run them on any node, and not only on the head.")
@_number("--gpus", click.FloatRange(0, 1, min_open=True), "The share of a GPU that a replica takes.")
@_number("--target-tokens", click.IntRange(min=1), "Queued on each replica. Default: a quarter of the queue.")
@_number("--upscale-seconds", click.FloatRange(min=0), "Over the target, before replicas are added.")
@_number("--downscale-seconds", click.FloatRange(min=0), "Under it, before they are removed.")
@_number(
    "--queue-tokens", click.IntRange(min=1), "A replica's queue. Default: half of --queue-seconds' work."
)
@_number("--queue-seconds", click.FloatRange(0, min_open=True), "The longest wait before a request starts.")
@number_option(
    "--pack-tokens", click.IntRange(min=1), DEFAULT_PACK_TOKENS, "The token budget of one forward pass."
)
@click.option("--cache-mb", type=click.FloatRange(min=0), help="Each replica's prefix cache. 0 turns it off.")
@precision_option
@address_option(help="Deploy to the cluster with this dashboard, and return.")
@click.option("--detach", is_flag=True, help="Deploy to the cluster at RAY_ADDRESS, and return.")
@click.option("--print-config", is_flag=True, help="Print the Serve configuration, and deploy nothing.")
@json_option
def serve(
    models: tuple[str, ...],
    port: int,
    keys: Path | None,
    log: Path | None,
    address: str | None,
    detach: bool,
    print_config: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Serve models. The first also answers to jev-latest, and models:/NAME@ALIAS follows the alias."""
    options["engine"] = {name: options.pop(name) for name in ("pack_tokens", "cache_mb", "precision")}
    options["learn"] = _learn_settings(options, models)
    options["decisions"] = _decision_settings(options, bool(address or print_config))
    tls_files = {name: options[name] for name in ("tls_cert", "tls_key") if options[name]}
    if any("-----BEGIN" in str(path) for path in tls_files.values()):
        raise InputError("--tls-cert and --tls-key take a file's path, and not its content.")
    if address or print_config:
        _check_suits_a_cluster(models if print_config else (), keys, log, *tls_files.values())
    if address or print_config or not (Cluster.current().is_embedded or session.JOB_VARIABLE in os.environ):
        warn_of_unsent_headers()
    if print_config:
        settings = validated(ServeSettings, options | {"keys_file": keys, "log": log})
        if not port:
            raise InputError("A Serve configuration needs a fixed --port.")
        config = serve_config(models, port, settings, list_trace_variables())
        if as_json:
            print_json(config)
        else:
            click.echo(yaml.safe_dump(config, sort_keys=False), nl=False)
        return
    if address:
        given = remote.get_typed_params(click.get_current_context()) | {"detach": True}
        job = remote.send(address, ["serve"], serve, given, environment=list_trace_variables())
        remote.follow(*job, as_json)
        return
    if detach and Cluster.current().is_embedded:
        raise InputError("An embedded Ray ends with the command. Leave out --detach, or give --address.")
    options |= {name: path.absolute() for name, path in tls_files.items()}
    settings = validated(ServeSettings, options | _keys(keys))
    if settings.tls_cert and settings.tls_key:
        Certificate(settings.tls_cert, settings.tls_key)
    _check_traces()
    from branchwise_serve.control.startup import prepare_routes

    routes, settings = prepare_routes(models, settings)
    list_names(routes, settings.aliases)
    for route in routes:  # a replica's own warning stays in Ray's logs
        route.model.warn_if_overridden(settings.engine.precision)

    if settings.learn and settings.decisions:
        click.echo(
            f"A student, {routes[0].model.manifest.name}, will learn from the answers. For that, the "
            f"states are logged in {settings.decisions.location}.",
            err=True,
        )

    from branchwise.loading.large import loading_large, prepare_large
    from branchwise_serve.ray.deploy import deploy, serving

    large = []
    if Cluster.current().is_embedded:
        port = claimable_port(port, settings.host)
        large = [name for route in routes for name in prepare_large(route.model, settings.engine.precision)]
    settings = settings.model_copy(update={"log": log_file(log, port)})
    with session.connected(serves=True):
        if detach:
            url, _ = deploy(routes, port, settings)
            show(Deployment(url=url, models=[route.model.uri for route in routes]), as_json)
            return
        with ExitStack() as stack:
            with loading_large(large):
                url, ingress = stack.enter_context(serving(routes, port, settings))
            stay_up(url, ingress, settings)
