"""What a user is told before a large model answers here: how it loads, and what would be faster."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

from branchwise.errors import InputError
from branchwise.loading.resolve import ResolvedModel
from branchwise.model.family import get_family, get_traits
from branchwise.model.spec import Precision

# A smaller one loads in a few seconds, and answers within one.
LARGE_WEIGHTS = 300_000_000
LOG_SECONDS = 20

logger = logging.getLogger(__name__)


def _is_large(model: ResolvedModel) -> bool:
    spec = model.manifest.spec
    if get_traits(spec).embeds_states:  # its users do not wait for transformers to be imported
        return False
    from branchwise.artifacts.backbones import load_config

    return get_family(spec).shape(load_config(spec, model.tuned_backbone())).weights >= LARGE_WEIGHTS


def _suggest_precision(model: ResolvedModel, precision: Precision) -> None:
    from branchwise.model.compute import suited_precisions

    is_chosen = model.manifest.precision or (precision != "auto" and not model.keeps_precision)
    if is_chosen or "int8" not in suited_precisions():
        return
    how = (
        "`models escalate --precision int8`, or `escalate.precision` in a recipe"
        if model.is_later_tier
        else "`--precision int8` to `serve` or `score`, or `precision` to a teacher or a `Decider`. For "
        "other commands, `branchwise models optimize MODEL DATA` stores a model in its fastest precision"
    )
    logger.warning(
        "%s will run in fp32. In int8 it would be two to three times as fast on this processor, with "
        "slightly different answers. To choose that, give %s.",
        model.name,
        how,
    )


@contextmanager
def _ticking(title: str) -> Iterator[None]:
    every = 1 if sys.stderr.isatty() else LOG_SECONDS
    is_done = threading.Event()
    with tqdm(desc=title, bar_format="{desc}: {elapsed}", leave=False) as bar:

        def tick() -> None:
            while not is_done.wait(every):
                bar.refresh()

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()


def prepare_large(model: ResolvedModel, precision: Precision) -> list[str]:
    """Downloads the model and the one that it escalates to, where they are large. Returns those names."""
    tiers = [model]
    with suppress(InputError):  # whoever loads the larger model reports its faults
        tiers += filter(None, [model.larger()])
    names = []
    for tier in filter(_is_large, tiers):
        from branchwise.artifacts.backbones import fetch_showing_progress

        _suggest_precision(tier, precision)
        fetch_showing_progress(tier.tuned_backbone() or tier.manifest.spec.backbone)
        names.append(tier.name)
    return names


@contextmanager
def loading_large(names: list[str]) -> Iterator[None]:
    """Shows the time that the block has taken, if it loads any of `prepare_large`'s models."""
    if not names:
        yield
        return
    with _ticking(f"Loading {' and '.join(names)}"):
        yield
