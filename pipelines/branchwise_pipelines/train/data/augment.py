"""Varying a step's records. Every draw is keyed by seed and step, and by the record or by its menu.

A question that goes before the state is drawn once per step and menu: a draw per record would stop records
sharing the menu. Option order is always drawn that way.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from branchwise.contract.hashing import stable_hash
from branchwise.contract.json import as_text
from branchwise.contract.records import LabelledChoice, LabelledQuestion, Record
from branchwise.contract.requests import MAX_OPTIONS, Choice
from branchwise.model.family import get_traits
from branchwise.model.filler import bury
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.rows.columns import fold
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.training import Augment

Rewordings = Mapping[str, Sequence[str]]

NONE_NAMES = (
    "none of the above",
    "none of these",
    "none",
    "something else",
    "not listed",
    "no option fits",
    "other",
    "none of the options",
)
IRRELEVANT_NAMES = (
    "tuba lessons",
    "the rings of Saturn",
    "sourdough starter",
    "medieval stained glass",
    "beekeeping",
    "origami cranes",
    "lighthouse keeping",
    "fossil ferns",
)
_CATCH_ALL = re.compile(r"(none|other|others|something else|not listed|no option fits)\b")
# Each kind of draw has a stream of its own, so turning one on leaves the others as they were.
_OPTIONS, _WORDING, _SIBLINGS, _FILLER, _SECOND_ORDER = range(1, 6)


def list_rewordings(recipe: Recipe) -> Rewordings:
    questions = (question for source in recipe.sources for question in source.questions.values())
    return {
        as_text(question.instructions): question.rewordings for question in questions if question.rewordings
    }


def _key(*texts: str) -> int:
    return stable_hash("\0".join(texts)) % 2**64


def _shuffled(question: Choice, seed: int, step: int, *stream: int) -> dict[str, Any]:
    options = list(question.criteria.items())
    rng = np.random.default_rng([seed, step, _key(*question.criteria), *stream])
    order = rng.permutation(len(options))
    return dict(options[index] for index in order)


def shuffle_options(record: Record, seed: int, step: int) -> None:
    for question in record.questions.values():
        if isinstance(question, Choice):
            question.criteria = _shuffled(question, seed, step)


def reordered(record: Record, key: tuple[int, int, int], share: float) -> dict[str, LabelledQuestion]:
    """Returns, for that share of records, a reordered copy of each Choice with three or more options."""
    if np.random.default_rng([*key, _SECOND_ORDER]).random() >= share:
        return {}
    return {
        name: question.model_copy(update={"criteria": _shuffled(question, *key[:2], _SECOND_ORDER)})
        for name, question in record.questions.items()
        if isinstance(question, Choice) and len(question.criteria) >= 3
    }


def vary(
    record: Record,
    key: tuple[int, int, int],
    settings: Augment,
    rewordings: Rewordings,
    spec: ModelSpec,
    tokenizer: SafeTokenizer,
) -> Record:
    """Returns the record varied, as a copy if anything may change. `key` is the seed, step and row."""
    if settings == Augment() and not rewordings:
        return record
    seed, step, row = key
    record = record.model_copy(deep=True)
    if settings.drop_questions:
        rng = np.random.default_rng([*key, _SIBLINGS])
        names = _thinned(list(record.questions), settings.drop_questions, rng)
        record.questions = {name: record.questions[name] for name in names}

    for name, question in record.questions.items():
        wording = as_text(question.instructions)
        owner = _key(wording, *question.outcomes) if _may_be_shared(question, spec) else _key(str(row), name)
        if others := rewordings.get(wording):
            choice = np.random.default_rng([seed, step, owner, _WORDING]).integers(len(others) + 1)
            question.instructions = [question.instructions, *others][choice]
        # Feedback is about the menu that was offered, so that menu stays.
        if (
            isinstance(question, LabelledChoice)
            and question.is_labelled
            and len(question.criteria) < MAX_OPTIONS
        ):
            _add_an_option(question, settings, np.random.default_rng([seed, step, owner, _OPTIONS]))

    if settings.filler and not record.conversation:
        rng = np.random.default_rng([*key, _FILLER])
        if rng.random() < settings.filler:
            # Half the room, which leaves the other half to the questions.
            spare_tokens = (spec.limits.path_tokens - len(tokenizer.encode(as_text(record.state)))) // 2
            record.state = bury(record.state, min(settings.filler_tokens, spare_tokens), tokenizer, rng)
    return record


def _may_be_shared(question: LabelledQuestion, spec: ModelSpec) -> bool:
    """Whether records may share the computing of the question, and so should get the same changes to it."""
    if get_traits(spec).is_encoder:
        return get_traits(spec).embeds_states
    return spec.has_large_menu(question, added_options=1) or spec.is_schema_first(question)


def _thinned(names: list[str], chance: float, rng: Generator) -> list[str]:
    """Returns the names, each left out with that chance, but never all."""
    kept = [name for name in names if rng.random() >= chance]
    return kept or [names[rng.integers(len(names))]]


def _add_an_option(question: LabelledChoice, settings: Augment, rng: Generator) -> None:
    """May add an irrelevant option, or a "none".

    Options make way for "none" whatever the label, so the menu itself says nothing about the answer.
    """
    draw = rng.random()
    with_none = settings.none_right + settings.none_wrong
    taken = {fold(name.replace("_", " ")) for name in question.criteria}
    if draw >= with_none:
        names = [name for name in settings.irrelevant_names or IRRELEVANT_NAMES if fold(name) not in taken]
        if names and draw < with_none + settings.irrelevant_option:
            question.criteria[names[rng.integers(len(names))]] = None
        return
    if any(map(_CATCH_ALL.match, taken)):  # it would be right whenever the new one is
        return
    none = NONE_NAMES[rng.integers(len(NONE_NAMES))]
    kept = _thinned(question.outcomes, settings.none_right / with_none, rng)
    question.criteria = {name: question.criteria[name] for name in kept} | {none: None}
    if question.label is not None and question.label not in kept:
        question.label = none
    if question.target:
        moved = sum(mass for name, mass in question.target.items() if name not in kept)
        question.target = {name: mass for name, mass in question.target.items() if name in kept}
        question.target[none] = moved
