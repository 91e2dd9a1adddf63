"""The commands that talk to a running endpoint."""

import asyncio
import json
import os
import urllib.error
import urllib.request
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from branchwise.contract.content import load_json, validated
from branchwise.contract.requests import Request
from branchwise.errors import BranchwiseError, InputError, located, open_text
from branchwise_cli.output import json_option, print_json, print_table
from branchwise_serve.settings import SDK_DEFAULT_MODEL

KEY_VARIABLE = "BRANCHWISE_API_KEY"
_SAMPLE = {
    "state": "I was charged twice for my March order. Please ring me right away, this cannot wait!",
    "questions": {
        "team": {
            "type": "choice",
            "instructions": "Which team?",
            "criteria": {"billing": None, "shipping": None},
        },
        "call": {"type": "noul", "instructions": "Does the customer want a phone call?"},
    },
}


def base_url(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value and not value.startswith(("http://", "https://")):
        raise click.BadParameter("give the endpoint's root, as in http://127.0.0.1:8000")
    return value and value.rstrip("/").removesuffix("/systemone").removesuffix("/v1")


def call(url: str, body: str | None = None, key: str | None = None) -> Any:
    request = urllib.request.Request(
        url, body.encode() if body else None, {"Content-Type": "application/json"}
    )
    if key := key or os.environ.get(KEY_VARIABLE):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=60
        ) as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        mend = f" Set {KEY_VARIABLE}." if getattr(error, "code", None) == 401 else ""
        raise BranchwiseError(f"{url} gave no answer: {error}.{mend}") from None


def _requests(path: Path) -> list[Any]:
    with open_text(path) as file, located(str(path)):
        text = file.read()
        are_lines = path.suffix.lower() in (".jsonl", ".ndjson")
        documents = [load_json(own) for own in (text.split("\n") if are_lines else [text]) if own.strip()]
        if not documents:
            raise InputError("it holds no request.")
        return [validated(Request, document).model_dump(exclude_unset=True) for document in documents]


@click.command()
@click.argument("url", callback=base_url)
@click.option(
    "--request", "path", type=click.Path(path_type=Path), help="A request, or a .jsonl file of them."
)
@click.option("--model", help=f"Default: each request's own, or {SDK_DEFAULT_MODEL}.")
@click.option("--latency-ms", type=click.FloatRange(0, min_open=True), default=1000.0, show_default=True)
@click.option("--percentile", type=click.FloatRange(50, 100), default=95.0, show_default=True)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600, min_open=True),
    default=10.0,
    show_default=True,
    help="At each rate.",
)
@click.option("--max-rate", type=click.FloatRange(0, min_open=True), default=2000.0, show_default=True)
@click.option(
    "--cached", is_flag=True, help="Repeat the states exactly. By default each gets a new first word."
)
@json_option
def bench(
    url: str,
    path: Path | None,
    model: str | None,
    latency_ms: float,
    percentile: float,
    seconds: float,
    max_rate: float,
    cached: bool,
    as_json: bool,
) -> None:
    """Find the requests a second that an endpoint holds at a latency target.

    It overloads the endpoint on purpose. The key is taken from BRANCHWISE_API_KEY.
    """
    from branchwise_serve.bench import Load, Trial, find_rate

    def tell(trial: Trial) -> None:
        latency = "no answers" if trial.latency_ms is None else f"p{percentile:g} {trial.latency_ms:.0f} ms"
        verdict = "holds" if trial.holds else "too much"
        click.echo(
            f"{trial.rate:8.1f} a second: {latency}, {trial.failed} of {trial.sent} failed, {verdict}",
            err=True,
        )

    given: list[Any] = _requests(path) if path else [_SAMPLE]
    requests = [own | {"model": model or own.get("model") or SDK_DEFAULT_MODEL} for own in given]
    load = Load(url, os.environ.get(KEY_VARIABLE), requests, cached)
    trials = asyncio.run(find_rate(load, latency_ms, percentile, seconds, max_rate, tell))
    result = {
        "rate": max((t.rate for t in trials if t.holds), default=0.0),
        "latency_ms": latency_ms,
        "percentile": percentile,
    }
    if as_json:
        print_json(result | {"trials": list(map(asdict, trials))})
    else:
        print_table(list(result.items()))
