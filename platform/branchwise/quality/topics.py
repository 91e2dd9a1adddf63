"""Teaching the guard its topics: prototypes of the known states, and how far from them is too far.

Shapes: N states, P prototypes, E their width.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from branchwise.contract.records import Record
from branchwise.contract.requests import Choice
from branchwise.decision.guard import Guard

MAX_PROTOTYPES = 256
# With its ancestors'. Each costs a request one more dot product.
MAX_KEPT = 2048
# So that no prototype is one person's text.
STATES_A_PROTOTYPE = 4
MIN_HELD_OUT = 50
# A state that is exactly at the limit must pass, whichever pack rounds it.
_ROUNDING = 1e-4


def is_out_of_scope(record: Record, options: Collection[str]) -> bool:
    return any(
        isinstance(question, Choice)
        and question.is_labelled
        and question.outcomes[question.gold()] in options
        for question in record.questions.values()
    )


def find_prototypes(vectors_NE: np.ndarray) -> np.ndarray:
    from sklearn.cluster import KMeans

    distinct = len(np.unique(vectors_NE, axis=0))
    count = min(MAX_PROTOTYPES, math.ceil(distinct / STATES_A_PROTOTYPE))
    centres_PE = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(vectors_NE).cluster_centers_
    return np.ascontiguousarray(centres_PE / np.linalg.norm(centres_PE, axis=1, keepdims=True), np.float32)


def _likeness(prototypes_PE: np.ndarray, vectors_NE: np.ndarray) -> np.ndarray:
    return np.asarray((vectors_NE @ prototypes_PE.T).max(1))


def _choose_limit(likeness_N: np.ndarray, share: float) -> float:
    """Returns the limit that flags that share of new states like these.

    Where these are too few to have such a share, it lies below them all, by their spread.
    """
    rank = math.floor(share * (len(likeness_N) + 1))
    if rank:
        return float(np.sort(likeness_N)[rank - 1]) - _ROUNDING
    return float(likeness_N.min() - likeness_N.std()) - _ROUNDING


def fit(guard: Guard, known_NE: np.ndarray, held_out_NE: np.ndarray) -> Guard:
    """Returns the guard with prototypes of the known states added, and a limit from the held-out ones.

    If those are few, a fifth of the known states is held out too.
    """
    assert guard.profile.topics
    if len(held_out_NE) < MIN_HELD_OUT and len(known_NE) >= 5:
        is_lent_N = np.arange(len(known_NE)) % 5 == 4
        held_out_NE = np.array([*held_out_NE, *known_NE[is_lent_N]])
        known_NE = known_NE[~is_lent_N]
    parts = [] if guard.prototypes is None else [guard.prototypes]
    if len(known_NE):
        parts.append(find_prototypes(known_NE))
    if not (parts and len(held_out_NE)):
        return guard
    prototypes_PE = np.concatenate(parts)[-MAX_KEPT:]
    limit = _choose_limit(_likeness(prototypes_PE, held_out_NE), guard.profile.topics.share)
    topics = guard.profile.topics.model_copy(update={"limit": limit})
    return replace(
        guard, profile=guard.profile.model_copy(update={"topics": topics}), prototypes=prototypes_PE
    )


def widen(guard: Guard, vectors_NE: np.ndarray) -> Guard:
    """Returns the guard calibrated on these states. If they have new topics, half of them teach those."""
    topics = guard.profile.topics
    assert topics
    if guard.prototypes is None or topics.limit is None:
        return fit(guard, vectors_NE[::2], vectors_NE[1::2])
    is_flagged_N = _likeness(guard.prototypes, vectors_NE) < topics.limit
    if is_flagged_N.mean() > max(0.1, 2 * topics.share):
        return fit(guard, vectors_NE[::2], vectors_NE[1::2])
    return fit(guard, vectors_NE[:0], vectors_NE) if len(vectors_NE) >= MIN_HELD_OUT else guard
