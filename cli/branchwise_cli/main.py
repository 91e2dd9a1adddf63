"""The entry point: the command tree, and how errors and interruptions end."""

import atexit
import gc
import logging
import os
import platform
import signal
import sys
import warnings
from typing import NoReturn

import click

from branchwise import __version__
from branchwise.cluster import session
from branchwise.errors import BranchwiseError, InputError
from branchwise.storage.home import sweep_home
from branchwise_cli.commands import (
    bench,
    clean,
    cluster,
    data,
    feedback,
    models,
    quality,
    retrain,
    review,
    serve,
    train,
)

# They only read files, or talk to a cluster.
_ON_ANY_SYSTEM = ("init", "submit", "jobs", "snapshot", "bench")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@click.pass_context
def branchwise(context: click.Context) -> None:
    """Train, calibrate, register and serve decision models.

    MODEL is a checkpoint folder or its URI, models:/NAME@ALIAS, models:/NAME/VERSION, a chat model as
    chat:HUB_ID, a published decision model as hub:HUB_ID, or an untrained backbone as base:HUB_ID.
    DATA is labelled records, or any file that the model's recipe reads.
    """
    if platform.system() != "Linux" and context.invoked_subcommand not in _ON_ANY_SYSTEM:
        raise BranchwiseError(
            f"Branchwise needs Linux, and this is {platform.system()}. Run it in a container, or send the "
            "work to a cluster with `branchwise submit`."
        )


for command in (
    train.demo,
    serve.serve,
    bench.bench,
    data.init,
    train.run,
    retrain.retrain,
    data.ingest,
    train.train,
    quality.calibrate,
    quality.thresholds,
    quality.evaluate,
    quality.check,
    quality.decide,
    data.score,
    review.review,
    models.models,
    feedback.feedback,
    clean.clean,
    cluster.submit,
    cluster.jobs,
    cluster.doctor,
    cluster.snapshot,
):
    branchwise.add_command(command)


def _set_up_logging() -> None:
    for package in ("branchwise", "branchwise_cli", "branchwise_pipelines", "branchwise_serve"):
        logger = logging.getLogger(package)
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def _give_up(message: str, status: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(status)


def _run() -> None:
    try:
        branchwise(standalone_mode=False)
    finally:
        # Abandoned work is finalised once Ray is gone, and each complaint would be a traceback.
        sys.unraisablehook = lambda unraisable: None


def main() -> None:
    # Imports and records are many lasting objects, which it would walk again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    _set_up_logging()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # not under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    sweep_home()
    try:
        _run()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        _give_up("Interrupted.", 130)
    except Exception as error:
        cause = (session.unwrapped_error(error) if "ray" in sys.modules else None) or error
        if not isinstance(cause, BranchwiseError | OSError):
            raise
        _give_up(f"Error: {cause}", 2 if isinstance(cause, InputError) else 1)
