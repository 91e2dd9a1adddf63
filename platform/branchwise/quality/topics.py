"""Teaching the guard its topics: prototypes of the known states, and how far from them is too far.

Shapes: N states, P prototypes, E their width, D the width of the projection.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from branchwise.contract.hashing import stable_hash
from branchwise.contract.records import Record
from branchwise.contract.requests import Choice
from branchwise.decision.guard import Guard
from branchwise.decision.likeness import Likeness

# Each costs a request one more dot product, which is short where there is a projection.
MAX_PROTOTYPES = 256
MAX_PROJECTED_PROTOTYPES = 1024
MAX_KEPT = 4096
"""With its ancestors'."""
PROJECTED_WIDTH = 64
# So that no prototype is one person's text.
MIN_STATES_A_PROTOTYPE = 4
# Clustering takes the square of this in time and memory.
MAX_CLUSTERED = 4000
MIN_HELD_OUT = 50
MAX_LENT = 1500
# Labels are topics where they are this many, and explain this share of the states' variance. A projection
# by fewer or vaguer labels would blind the guard to what is far off.
MIN_TOPICS = 10
MIN_EXPLAINED = 0.2
# A direction is shortened by a factor of √2 where a label's own states vary this many times the average.
_SHRINKAGE = 2.0
# The penalty's standard deviation, over the cosine's. With fewer states, the projection counts for less.
_PENALTY_WEIGHT = 1.5
_FULL_WEIGHT_STATES = 3000
# A state that is exactly at the limit must pass, whichever pack rounds it.
_ROUNDING = 1e-4
# Where all states are alike, as in a table with no text, a limit this high would only measure rounding.
_MAX_LIMIT = 0.998
_LIMIT_IF_ALIKE = 0.9
_NO_LABEL = 0


@dataclass(frozen=True)
class States:
    """Unit vectors, each with a hash of its label."""

    vectors_NE: np.ndarray
    labels_N: np.ndarray

    def __len__(self) -> int:
        return len(self.labels_N)

    def __getitem__(self, rows: slice | np.ndarray) -> "States":
        return States(self.vectors_NE[rows], self.labels_N[rows])


def is_out_of_scope(record: Record, options: Collection[str]) -> bool:
    return any(
        isinstance(question, Choice)
        and question.is_labelled
        and question.outcomes[question.gold()] in options
        for question in record.questions.values()
    )


def hash_label(record: Record) -> int:
    """Hashes the answer to the record's finest Choice."""
    choices = [each for each in record.questions.values() if isinstance(each, Choice) and each.is_labelled]
    finest = max(choices, key=lambda choice: len(choice.criteria), default=None)
    return stable_hash(finest.outcomes[finest.gold()]) if finest else _NO_LABEL


def _average(vectors_NE: np.ndarray, slots_N: np.ndarray) -> np.ndarray:
    return np.array([vectors_NE[slots_N == slot].mean(0) for slot in range(slots_N.max() + 1)])


def _cluster(vectors_NE: np.ndarray, count: int) -> np.ndarray:
    """Returns the means of up to that many clusters. A small cluster takes in its nearest states."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import squareform

    if count < 2:
        return np.asarray(vectors_NE.mean(0, keepdims=True))
    vectors_NE = vectors_NE[:MAX_CLUSTERED]
    distances = np.sqrt(np.maximum(2 - 2 * squareform(vectors_NE @ vectors_NE.T, checks=False), 0))
    slots_N = fcluster(linkage(distances, "ward"), count, "maxclust") - 1
    means_PE = _average(vectors_NE, slots_N)
    for slot in np.flatnonzero(np.bincount(slots_N) < MIN_STATES_A_PROTOTYPE):
        means_PE[slot] = vectors_NE[np.argsort(vectors_NE @ means_PE[slot])[-MIN_STATES_A_PROTOTYPE:]].mean(0)
    return means_PE


def _merge_rare(known: States) -> States:
    """Returns the states with no label in place of one that is too rare for a prototype."""
    _, slots_N, counts = np.unique(known.labels_N, return_inverse=True, return_counts=True)
    return States(
        known.vectors_NE, np.where(counts[slots_N] < MIN_STATES_A_PROTOTYPE, _NO_LABEL, known.labels_N)
    )


def find_prototypes(known: States, is_projected: bool) -> States:
    """Returns means of several states each. For a projection, each has states of one label."""
    budget = MAX_PROJECTED_PROTOTYPES if is_projected else MAX_PROTOTYPES
    size = max(MIN_STATES_A_PROTOTYPE, len(known) / budget)
    labels_N = _merge_rare(known).labels_N if is_projected else np.full(len(known), _NO_LABEL)
    means = {}
    for label in np.unique(labels_N):
        own_NE = known.vectors_NE[labels_N == label]
        if len(own_NE) >= min(MIN_STATES_A_PROTOTYPE, len(known)):
            means[label] = _cluster(own_NE, int(len(own_NE) / size))
    if not means:
        return find_prototypes(known, is_projected=False)
    return States(
        np.concatenate(list(means.values())), np.repeat(list(means), list(map(len, means.values())))
    )


def find_projection(known: States) -> np.ndarray | None:
    """Returns the directions that tell the labels apart, or None if the labels are not topics."""
    known = _merge_rare(known)
    labels, slots_N = np.unique(known.labels_N, return_inverse=True)
    if len(labels) < MIN_TOPICS:
        return None
    residuals_NE = known.vectors_NE - _average(known.vectors_NE, slots_N)[slots_N]
    within_EE = residuals_NE.T @ residuals_NE / (len(known) - len(labels))
    total_EE = np.cov(known.vectors_NE.T)
    if within_EE.trace() + _ROUNDING > (1 - MIN_EXPLAINED) * total_EE.trace():
        return None
    variances, directions_EE = np.linalg.eigh(within_EE.astype(float))
    damped_EE = directions_EE / np.sqrt(1 + variances / (_SHRINKAGE * variances.mean() + 1e-6))
    _, components_EE = np.linalg.eigh(damped_EE.T @ total_EE @ damped_EE)
    return np.ascontiguousarray(damped_EE @ components_EE[:, -PROJECTED_WIDTH:], np.float32)


def _learn(guard: Guard, known: States) -> Guard:
    """Returns the guard with prototypes of these states, beside those of its own that they do not cover."""
    projection_ED = guard.projection
    found = find_prototypes(known, projection_ED is not None)
    means_PE, labels_P = found.vectors_NE, found.labels_N
    if guard.prototypes is not None:
        cosines = Likeness(_normalise(means_PE), None, None).measure_cosines
        is_kept_P = cosines(_normalise(guard.prototypes)) < np.median(cosines(known.vectors_NE))
        earlier_P = np.full(len(is_kept_P), _NO_LABEL) if guard.labels is None else guard.labels
        means_PE = np.concatenate([guard.prototypes[is_kept_P], means_PE])[-MAX_KEPT:]
        labels_P = np.concatenate([earlier_P[is_kept_P], labels_P])[-MAX_KEPT:]
    if projection_ED is None:
        return replace(guard, prototypes=_normalise(means_PE), labels=None)
    return replace(guard, prototypes=means_PE.astype(np.float16), labels=labels_P)


def _normalise(vectors_NE: np.ndarray) -> np.ndarray:
    vectors_NE = vectors_NE.astype(np.float32)
    return np.asarray(vectors_NE / np.linalg.norm(vectors_NE, axis=1, keepdims=True))


def _weigh_penalty(guard: Guard, vectors_NE: np.ndarray) -> np.ndarray:
    """Returns the projection at the scale that gives the penalty its weight beside the cosine."""
    weight = _PENALTY_WEIGHT * min(1.0, len(vectors_NE) / _FULL_WEIGHT_STATES)
    vectors_NE = vectors_NE[:_FULL_WEIGHT_STATES]
    _, penalties_N = guard.likeness.measure_penalties(vectors_NE)
    ratio = (guard.likeness.measure_cosines(vectors_NE).std() + 1e-3) / (penalties_N.std() + 1e-3)
    return np.asarray(weight * ratio * guard.projection, np.float32)


def _set_limit(guard: Guard, held_out_NE: np.ndarray) -> Guard:
    """Returns the guard with the limit that flags its share of new states like these.

    Where these are too few to have such a share, it lies below them all, by their spread.
    """
    assert guard.profile.topics
    likeness_N = np.sort(guard.likeness.measure(held_out_NE))
    rank = math.floor(guard.profile.topics.share * (len(likeness_N) + 1))
    limit = float(likeness_N[rank - 1] if rank else likeness_N[0] - likeness_N.std()) - _ROUNDING
    topics = guard.profile.topics.model_copy(
        update={"limit": _LIMIT_IF_ALIKE if limit > _MAX_LIMIT else limit}
    )
    return replace(guard, profile=guard.profile.model_copy(update={"topics": topics}))


def fit(guard: Guard, known: States, held_out_NE: np.ndarray, keeps_projection: bool = False) -> Guard:
    """Returns the guard with prototypes of the known states added, and a limit from the held-out ones.

    If those are few, a fifth of the known states is held out too, and learned once the limit is set.
    """
    is_lent_N = np.zeros(len(known), bool)
    if len(held_out_NE) < MIN_HELD_OUT:
        is_lent_N[4 : 5 * MAX_LENT : 5] = True
        held_out_NE = np.array([*held_out_NE, *known.vectors_NE[is_lent_N]])
    if not len(held_out_NE) or (guard.prototypes is None and not len(known)):
        return guard
    if not len(known):
        return _set_limit(guard, held_out_NE)
    kept = known[~is_lent_N]
    own_ED = None if keeps_projection else find_projection(kept)
    if own_ED is not None or guard.prototypes is None:
        guard = replace(guard, projection=own_ED)
    fitted = _learn(guard, kept)
    if own_ED is not None:
        fitted = replace(fitted, projection=_weigh_penalty(fitted, kept.vectors_NE))
    fitted = _set_limit(fitted, held_out_NE)
    if is_lent_N.any():
        return _learn(replace(guard, profile=fitted.profile, projection=fitted.projection), known)
    return fitted


def widen(guard: Guard, states: States, never_tightens: bool = False) -> Guard:
    """Returns the guard calibrated on these states. If they have new topics, half of them teach those."""
    topics = guard.profile.topics
    assert topics
    if guard.prototypes is None or topics.limit is None:
        return fit(guard, states[::2], states.vectors_NE[1::2])
    is_flagged_N = guard.likeness.measure(states.vectors_NE) < topics.limit
    if is_flagged_N.mean() > max(0.1, 2 * topics.share):
        wider = fit(guard, states[::2], states.vectors_NE[1::2], keeps_projection=True)
    else:
        wider = _set_limit(guard, states.vectors_NE) if len(states) >= MIN_HELD_OUT else guard
    limit = wider.profile.topics.limit if wider.profile.topics else None
    is_stricter = limit is not None and limit > topics.limit
    return replace(wider, profile=guard.profile) if never_tightens and is_stricter else wider
