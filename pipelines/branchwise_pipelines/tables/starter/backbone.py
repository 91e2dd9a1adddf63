"""Which backbone suits a sample of some data, and how long a causal one would train."""

import timeit
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import regex

from branchwise.contract.json import walk_texts
from branchwise.contract.trained import collect_questions
from branchwise_pipelines.recipe.schema import MULTILINGUAL_ENCODER, SMALL_BACKBONE
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.tables.starter.roles import Roles
from branchwise_pipelines.tables.starter.sample import TableSample

# One token's step of the small causal model under LoRA in fp32, as the work of a large matrix product in the
# same time. It was measured on a Zen 5 core.
FLOPS_A_TOKEN = 1e9
CHARACTERS_A_TOKEN = 4
# What a question takes beside its words, and a run beside its steps.
TOKENS_A_QUESTION = 15
SECONDS_A_RUN = 60
_FOREIGN_SHARE = 0.1
# Words that are common in English, and rare in other languages.
_ENGLISH = frozenset(
    """the and of to is are was you it that this for with my have not on be can how what i your
    please at""".split()  # noqa: SIM905
)
# The commonest words of other languages in the Latin script, apart from those that English has too.
_FOREIGN = frozenset(
    """de la le les des et est une je pas que el los las por para con una es mi und ich der das ist nicht ein
    het een ik niet il di che non per um uma não och att jag är nie się jest ve bir bu yang dan saya tidak
    không của và ja ei og jeg ikke""".split()  # noqa: SIM905
)


class BackboneChoice(NamedTuple):
    name: str
    reason: str

    @property
    def is_encoder(self) -> bool:
        return self.name != SMALL_BACKBONE


def _is_foreign(text: str) -> bool:
    letters = regex.findall(r"\p{L}", text)
    if len(regex.findall(r"(?=\p{L})\P{Latin}", text)) > 0.3 * len(letters):
        return True
    words = regex.findall(r"\p{L}+", text.casefold())
    foreign = sum(word in _FOREIGN or not word.isascii() for word in words)
    english = sum(word in _ENGLISH for word in words)
    return foreign > english + 0.1 * len(words)


def _have_varying_questions(records: Sequence[dict[str, Any]]) -> bool:
    try:
        return any(known.varies for known in collect_questions(records))
    except (AttributeError, KeyError, TypeError, ValueError):  # ingest names the faulty record
        return True


def choose_backbone(sample: TableSample, roles: Roles) -> BackboneChoice:
    are_worded_by_row = roles.says_yes_or_no and len(roles.labels[0].labels) > 1
    if are_worded_by_row or _have_varying_questions(sample.records):
        return BackboneChoice(SMALL_BACKBONE, "the questions vary by row, which needs a causal model")
    excerpts = [make_excerpt(record["state"]) for record in sample.records]
    excerpts = excerpts or max(roles.state, key=lambda column: column.characters).excerpts
    return choose_encoder(excerpts)


def make_excerpt(state: Any) -> str:
    """Returns enough of a state's text to tell its language."""
    return " ".join(walk_texts(state))[:300]


def choose_encoder(excerpts: Sequence[str]) -> BackboneChoice:
    reason = "fixed questions suit an encoder, which trains in minutes"
    if sum(map(_is_foreign, excerpts)) > _FOREIGN_SHARE * len(excerpts):
        return BackboneChoice(MULTILINGUAL_ENCODER, f"{reason}. Some texts are not in English")
    return BackboneChoice(SMALL_ENCODER, reason)


def estimate_time(sample: TableSample, roles: Roles, rows: float) -> str:
    """Returns, in words, how long the causal model takes over that many rows on this machine's CPU."""
    if sample.records:
        characters = fmean(
            len("".join(walk_texts([record["state"], record["questions"]]))) for record in sample.records
        )
        questions = fmean(len(record["questions"]) for record in sample.records)
    else:
        characters = sum(column.characters for column in (*roles.state, *roles.labels)) / sample.rows
        questions = len(roles.labels)
    tokens = rows * (characters / CHARACTERS_A_TOKEN + questions * TOKENS_A_QUESTION)
    matrix = np.ones((1024, 1024), np.float32)
    flops = 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=4))
    minutes = (SECONDS_A_RUN + tokens * FLOPS_A_TOKEN / flops) / 60
    amount, unit = (minutes, "minutes") if minutes < 90 else (minutes / 60, "hours")
    return f"about {max(2, float(f'{amount:.1g}')):,.0f} {unit}"
