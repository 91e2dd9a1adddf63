"""The command that measures an endpoint."""

import asyncio
import os
from pathlib import Path
from typing import Any

import click

from branchwise.contract.json import load_json
from branchwise.contract.requests import Request
from branchwise.contract.schema import validated
from branchwise.errors import InputError, error_prefix
from branchwise.remote.address import SDK_DEFAULT_MODEL
from branchwise.storage.text import open_text
from branchwise_cli.options import (
    PATH,
    base_url,
    json_option,
    number_option,
)
from branchwise_cli.printing.basics import print_fields, print_result, show
from branchwise_serve.client.http import KEY_VARIABLE, Benchmark, RateTrial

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


def _read_requests(path: Path) -> list[Any]:
    with open_text(path) as file, error_prefix(str(path)):
        text = file.read()
        are_lines = path.suffix.lower() in (".jsonl", ".ndjson")
        parts = text.split("\n") if are_lines else [text]
        documents = [load_json(part) for part in parts if part.strip()]
        if not documents:
            raise InputError("it holds no request.")
        return [validated(Request, document).model_dump(exclude_unset=True) for document in documents]


@click.command()
@click.argument("url", callback=base_url)
@click.option("--request", "path", type=PATH, help="A request, or a .jsonl file of them.")
@click.option("--model", help=f"Default: each request's own, or {SDK_DEFAULT_MODEL}.")
@number_option("--latency-ms", click.FloatRange(0, min_open=True), 1000.0)
@number_option("--percentile", click.FloatRange(50, 100), 95.0)
@number_option("--seconds", click.FloatRange(0, 3600, min_open=True), 10.0, "At each rate.")
@number_option("--max-rate", click.FloatRange(0, min_open=True), 2000.0)
@click.option(
    "--cached",
    is_flag=True,
    help="Repeat the states exactly. By default, all that reach the backbone get a new word.",
)
@json_option
def bench(
    url: str, path: Path | None, model: str | None, cached: bool, as_json: bool, **search: float
) -> None:
    """Find the requests a second that an endpoint holds at a latency target.

    It overloads the endpoint on purpose. The key is taken from BRANCHWISE_API_KEY.
    """
    from branchwise_serve.client.bench import Load, find_rate

    percentile = search["percentile"]

    def tell(trial: RateTrial) -> None:
        latency = "no answers" if trial.latency_ms is None else f"p{percentile:g} {trial.latency_ms:.0f} ms"
        verdict = "holds" if trial.holds else "too much"
        click.echo(
            f"{trial.rate:8.1f} a second: {latency}, {trial.failed} of {trial.sent} failed, {verdict}",
            err=True,
        )

    given: list[Any] = _read_requests(path) if path else [_SAMPLE]
    requests = [request | {"model": model or request.get("model") or SDK_DEFAULT_MODEL} for request in given]
    load = Load(url, os.environ.get(KEY_VARIABLE), requests, cached)
    show(asyncio.run(find_rate(load, tell, **search)), as_json)


@print_result.register
def _benchmark(result: Benchmark) -> None:
    print_fields(result.dump(), without={"trials"})
