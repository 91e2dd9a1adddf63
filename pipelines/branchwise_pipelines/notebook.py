"""`branchwise.run`: training from Python."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from branchwise.cluster import session
from branchwise_pipelines.ingest.recipe_files import recipe_with_its_files
from branchwise_pipelines.train import RunResult
from branchwise_pipelines.train.driver.early import connected_to_train


@contextmanager
def _progress_shown() -> Iterator[None]:
    """Prints progress as the command does, unless the program has set logging up itself."""
    loggers = [logging.getLogger(package) for package in ("branchwise", "branchwise_pipelines")]
    levels = {logger: logger.level for logger in loggers if not logger.hasHandlers()}
    handler = logging.StreamHandler(sys.stderr)
    for logger in levels:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)


def run(recipe: str | Path, *overrides: str, resume: str | None = None) -> RunResult:
    """Ingests, trains, calibrates, evaluates and registers, as `branchwise run` does.

    `recipe` is a YAML file, and each override is KEY=VALUE. `resume` is an interrupted run's id.
    """
    loaded = recipe_with_its_files(Path(recipe), overrides, is_resumed=resume is not None)
    with _progress_shown(), connected_to_train(loaded):
        from branchwise_pipelines.run import run_recipe

        try:
            return run_recipe(loaded, resume)
        except Exception as error:
            if cause := session.unwrapped_error(error):
                raise cause from None
            raise
