"""All the checks, on samples that are sized to take under a minute with the small backbone on a CPU."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from branchwise.contract.records import Record
from branchwise.contract.requests import Choice, Request
from branchwise.model.engine import Engine
from branchwise.model.family import get_family
from branchwise.model.network import Network
from branchwise.model.rendering import Askable, Batch
from branchwise.model.spec import EngineSettings
from branchwise.quality.checks import mechanism, robustness
from branchwise.quality.results import Checks

SAMPLE_TOKENS = 2000
PACKED_TOKENS = 600
PACKED_REQUESTS = 4
PACKED_QUESTIONS = 4
NEEDLE_TRIALS = 2
SUBSET_QUESTIONS = 30
# The most that a check adds to a state or to a record's question, even at a token a byte.
ADDED_TOKENS = 512
SETTINGS = EngineSettings(precision="fp32", cache_mb=256)

_COLOURS = ("red", "green", "blue", "yellow", "black")
_BUILT_IN = [
    mechanism.make_request(
        f"The {thing} by the window is {colour}.",
        {"q": {"type": "choice", "instructions": "Which colour is it?", "criteria": dict.fromkeys(_COLOURS)}},
    )
    for thing in ("chair", "vase", "coat", "kettle")
    for colour in _COLOURS
]

Item = TypeVar("Item")


def _take_budget(
    tokens: int, items: Iterable[Item], ask: Callable[[Item], Askable], engine: Engine
) -> list[Item]:
    """Returns the first items, up to and including the one that reaches the budget of tokens."""
    batch = Batch()
    taken = []
    for item in items:
        taken.append(item)
        batch.add(engine.renderer.render(ask(item)))
        if batch.tokens >= tokens:
            break
    return taken


def _sample(records: Sequence[Record | Request], effort: int) -> Sequence[Record | Request]:
    return random.Random(0).sample(records, min(len(records), 200 * effort)) or _BUILT_IN


def _needle_lengths(effort: int) -> list[int]:
    return [tokens for tokens in (128, 512, 2048, 7680, 32_000) if tokens <= 2048 * effort]


def count_path_tokens(longest_record: int, effort: int = 1) -> int:
    """Returns the longest path that the checks can make, from records whose longest has that many tokens."""
    return max(longest_record, *_needle_lengths(effort)) + ADDED_TOKENS


def engine_for_checks(model: Network, records: Sequence[Record | Request], effort: int = 1) -> Engine:
    """Returns an engine with a small cache: in fp32 the usual one takes gigabytes, and weights double."""
    longest = max(model.renderer.render(record).longest_sequence for record in _sample(records, effort))
    # A copy, since the manifest has the same spec.
    spec = model.spec.model_copy(deep=True)
    spec.limits.path_tokens = min(spec.limits.path_tokens, count_path_tokens(longest, effort))
    model.use_spec(spec)
    # A hybrid's chunks round each pack their own way, which int8 would magnify past the checks' tolerance.
    if get_family(spec).shape(model.backbone.config).linear_layers:
        model.compute = model.compute.in_fp32()
    return get_family(spec).engine(model, SETTINGS)


def run_checks(engine: Engine, records: Sequence[Record | Request] = (), effort: int = 1) -> Checks:
    """Runs every check, in fp32 or int8. `effort` multiplies the samples and the needle's longest state."""
    records = _sample(records, effort)
    choices = [
        (record.state, question)
        for record in records
        for question in record.questions.values()
        if isinstance(question, Choice)
    ]
    asked = _take_budget(SAMPLE_TOKENS * effort, choices, lambda pair: robustness.alone(*pair), engine)
    long_menus = [pair for pair in asked if len(pair[1].criteria) >= 3]
    trimmed = (
        record.model_copy(update={"questions": dict(list(record.questions.items())[:PACKED_QUESTIONS])})
        for record in records[: PACKED_REQUESTS * effort]
    )
    return {
        "isolation": mechanism.isolation(engine),
        "packed": mechanism.packed_against_separate(
            engine, _take_budget(PACKED_TOKENS * effort, trimmed, lambda record: record, engine)
        ),
        "forgery": mechanism.forgery(engine),
        "option_order": robustness.option_order(engine, long_menus),
        "menu_subset": robustness.menu_subset(engine, long_menus[: SUBSET_QUESTIONS * effort]),
        "irrelevant_option": robustness.irrelevant_option(engine, asked),
        "needle": robustness.needle(engine, _needle_lengths(effort), NEEDLE_TRIALS * effort),
    }
