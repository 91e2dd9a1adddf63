"""The command that starts an endpoint, here or on a cluster."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import yaml

from branchwise import runtime
from branchwise.contract.content import validated
from branchwise.decisions.log import DecisionLog
from branchwise.errors import InputError
from branchwise.home import home
from branchwise.model.spec import DEFAULT_PACK_TOKENS
from branchwise.storage import Place, is_uri, refuse_secret
from branchwise_cli import remote
from branchwise_cli.output import address_option, json_option, precision_option, print_json, report
from branchwise_serve.keys import parse_keys, read_keys
from branchwise_serve.routes import first_routes, names_of
from branchwise_serve.settings import LOOPBACK, ServeSettings, serve_config

DEFAULT_PORT = 8000
PORTS = click.IntRange(0, 65535)
KEYS_VARIABLE = "BRANCHWISE_API_KEYS"
_DEFAULTS = ServeSettings()


def _news(status: dict[str, Any]) -> set[str]:
    lines = {f"Alert: {alert['route']} {alert['reason']}: {alert['message']}" for alert in status["alerts"]}
    for own in status["models"]:
        canary = f", and trying {own['canary']['model']}" if own["canary"] else ""
        lines.add(f"{own['name']} is {own['model']}{canary}.")
    return lines


def stay_up(url: str, ingress: Any, log: Path | None) -> None:
    """Tells of rollouts and alerts as they come."""
    click.echo(f"Serving at {url}. Press Ctrl-C to stop." + f" The log is {log}." * bool(log), err=True)
    told: set[str] = set()
    with suppress(KeyboardInterrupt):
        while True:
            with suppress(Exception):  # the ingress is restarting
                news = _news(ingress.status.remote().result(timeout_s=10))
                for line in sorted(news - told):
                    click.echo(line, err=True)
                told = news
            time.sleep(3)


def log_file(given: Path | None, port: int) -> Path | None:
    """On a cluster the ingress is on another machine, and by default logs where Ray does."""
    if not runtime.is_embedded():
        return given
    path = (given or home() / "logs" / f"serve-{port}.jsonl").resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()
    return path


def _keys(file: Path | None) -> dict[str, Any]:
    if file and not read_keys(file):
        raise InputError(f"{file} holds no key. Write one on each line.")
    digests = parse_keys(
        os.environ.get(KEYS_VARIABLE, "").replace(",", "\n").splitlines(), f"{KEYS_VARIABLE}, entry"
    )
    if KEYS_VARIABLE in os.environ and not (digests or file):
        raise InputError(f"{KEYS_VARIABLE} is set, and holds no key. Fill it in, or unset it.")
    os.environ.pop(KEYS_VARIABLE, None)  # Ray's processes would inherit it
    return {"keys_file": file and file.absolute(), "key_digests": digests}


def _check_suits_a_cluster(models: tuple[str, ...], *paths: Path | None) -> None:
    if KEYS_VARIABLE in os.environ:
        raise InputError(f"Keys are never sent to a cluster. Unset {KEYS_VARIABLE}, and give --keys FILE.")
    if not all(path.is_absolute() for path in paths if path):
        raise InputError("--keys and --log name files on the cluster's head. Give absolute paths.")
    for model in map(refuse_secret, models):
        if not (model.startswith(("models:", "base:", "/")) or is_uri(model)):
            raise InputError(f"The cluster cannot read {model}. Give models:/NAME@ALIAS, or a URI.")


def _pairs(*names: str, metavar: str, help: str) -> Any:
    def parse(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
        if not all(all(value.partition("=")) for value in values):
            raise click.BadParameter(f"write {metavar}")
        if len(pairs := dict(value.split("=", 1) for value in values)) < len(values):
            raise click.BadParameter("a name is given twice")
        return pairs

    return click.option(*names, multiple=True, callback=parse, metavar=metavar, help=help)


def _decision_settings(options: dict[str, Any], is_for_a_cluster: bool) -> dict[str, Any] | None:
    """Takes its flags out of `options`."""
    flags = {"share": "decisions_share", "days": "decisions_days", "redact": "redact", "explore": "explore"}
    given = {key: value for key, flag in flags.items() if (value := options.pop(flag))}
    if (location := options["decisions"]) is None:
        for key in given:
            raise InputError(
                f"--{flags[key].replace('_', '-')} is for the decision log. Add --decisions DIR."
            )
        return None
    if not location or (is_for_a_cluster and not (is_uri(location) or location.startswith("/"))):
        raise InputError("Give --decisions a folder: for a cluster, a URI or an absolute path on its head.")
    return given | {"location": str(Place.at(location))}


def _number(name: str, kind: click.ParamType, help: str) -> Any:
    default = getattr(_DEFAULTS, name.removeprefix("--").replace("-", "_"))
    return click.option(name, type=kind, default=default, show_default=default is not None, help=help)


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--host", default=LOOPBACK, show_default=True, help="Any other than loopback needs keys.")
@click.option("--port", type=PORTS, default=DEFAULT_PORT, show_default=True, help="0 takes any free port.")
@click.option(
    "--keys", type=click.Path(path_type=Path), help="A file with a key on each line, and its rate limit."
)
@click.option("--allow-anonymous", is_flag=True, help="Listen beyond loopback with no keys.")
@_pairs("--alias", "aliases", metavar="NAME=MODEL", help="Another name for a model.")
@click.option(
    "--log", type=click.Path(dir_okay=False, path_type=Path), help="Default: in BRANCHWISE_HOME/logs."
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
@_number("--min-replicas", click.IntRange(min=0), "For each backbone. 0 scales to zero.")
@_number("--max-replicas", click.IntRange(min=1), "Default: one a GPU or 4 cores.")
@_number("--gpus", click.FloatRange(0, 1, min_open=True), "The share of a GPU that a replica takes.")
@_number("--target-tokens", click.IntRange(min=1), "Queued on each replica. Default: a quarter of the queue.")
@_number("--upscale-seconds", click.FloatRange(min=0), "Over the target, before replicas are added.")
@_number("--downscale-seconds", click.FloatRange(min=0), "Under it, before they are removed.")
@_number(
    "--queue-tokens", click.IntRange(min=1), "A replica's queue. Default: half of --queue-seconds' work."
)
@_number("--queue-seconds", click.FloatRange(0, min_open=True), "The longest wait before a request starts.")
@click.option(
    "--pack-tokens",
    type=click.IntRange(min=1),
    default=DEFAULT_PACK_TOKENS,
    show_default=True,
    help="The token budget of one forward pass.",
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
    options["decisions"] = _decision_settings(options, bool(address or print_config))
    if address or print_config:
        _check_suits_a_cluster(models if print_config else (), keys, log)
    if print_config:
        settings = validated(ServeSettings, options | {"keys_file": keys, "log": log})
        if not port:
            raise InputError("A Serve configuration needs a fixed --port.")
        config = serve_config(models, port, settings)
        return (
            print_json(config) if as_json else click.echo(yaml.safe_dump(config, sort_keys=False), nl=False)
        )
    if address:
        given = remote.given_in(click.get_current_context()) | {"detach": True}
        remote.exit_as(ended := remote.follow(*remote.send(address, ["serve"], serve, given)))
        return report(ended["result"], as_json)
    if detach and runtime.is_embedded():
        raise InputError("An embedded Ray ends with the command. Leave out --detach, or give --address.")
    settings = validated(ServeSettings, options | _keys(keys))
    names_of(routes := first_routes(models), settings.aliases)

    if settings.decisions:  # to report a bad store before Ray starts; only a deploy changes its settings
        DecisionLog.create(settings.decisions.location, {})

    from branchwise_serve.app import claimable_port, deploy, serving

    port = claimable_port(port, settings.host) if runtime.is_embedded() else port
    settings = settings.model_copy(update={"log": log_file(log, port)})
    with runtime.connected(serves=True):
        if detach:
            url, _ = deploy(routes, port, settings)
            return report({"url": url, "models": [route.model.uri for route in routes]}, as_json)
        with serving(routes, port, settings) as (url, ingress):
            return stay_up(url, ingress, settings.log)
