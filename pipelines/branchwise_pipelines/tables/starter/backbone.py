"""Which backbone suits a sample of some data."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import regex

from branchwise.contract.json import walk_texts
from branchwise.contract.trained import collect_questions
from branchwise_pipelines.recipe.schema import MULTILINGUAL_ENCODER, SMALL_BACKBONE
from branchwise_pipelines.recipe.teaching import SMALL_ENCODER
from branchwise_pipelines.tables.starter.roles import Roles
from branchwise_pipelines.tables.starter.sample import TableSample

# In characters, about the small encoder's window. Past it, a state is the average of its parts.
SHORT_TEXT = 1000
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
    questions_vary: bool = False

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
        return BackboneChoice(SMALL_BACKBONE, "the questions vary by row, which needs a causal model", True)
    states = [" ".join(walk_texts(record["state"])) for record in sample.records]
    if states:
        characters = fmean(map(len, states))
        excerpts = [state[:300] for state in states]
    else:
        characters = sum(column.characters / max(1, column.filled) for column in roles.texts)
        excerpts = max(roles.texts, key=lambda column: column.characters).excerpts
    if characters > SHORT_TEXT:
        return BackboneChoice(SMALL_BACKBONE, "the texts are long, and a causal model reads each as a whole")
    reason = "fixed questions on short texts suit an encoder, which trains in minutes"
    if sum(map(_is_foreign, excerpts)) > _FOREIGN_SHARE * len(excerpts):
        return BackboneChoice(MULTILINGUAL_ENCODER, f"{reason}. Some texts are not in English")
    return BackboneChoice(SMALL_ENCODER, reason)
