"""The command that answers one request in this process, without Ray."""

from typing import BinaryIO

import click

from branchwise.contract.content import MAX_BODY_BYTES, load_json, validated
from branchwise.contract.requests import Request
from branchwise.errors import InputError, located
from branchwise_cli.output import print_json


@click.command()
@click.argument("model")
@click.argument("file", metavar="REQUEST.json", type=click.File("rb"))
@click.option("--json", is_flag=True, expose_value=False, help="The answer is always JSON.")
def decide(model: str, file: BinaryIO) -> None:
    """Answer one request. Give - to read it from standard input."""
    with located(file.name):
        body = file.read(MAX_BODY_BYTES + 1)
        if len(body) > MAX_BODY_BYTES:
            raise InputError(f"a request is at most {MAX_BODY_BYTES // 2**20} MiB. Shorten it.")
        request = validated(Request, load_json(body))

    from branchwise.decider import Decider

    decider = Decider.load(model)
    with located(file.name):
        print_json(decider.decide(request).model_dump())
