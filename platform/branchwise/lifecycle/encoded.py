"""Reusing the vectors that a run's fit made of its states, since encoding them is most of a run's work."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from branchwise.loading.resolve import ResolvedModel
from branchwise.model.engine import EncodeStates
from branchwise.quality.predictions import Prediction

KnownVectors = Mapping[str, np.ndarray]
"""One model's vectors of some texts."""


def reuse_vectors(known: KnownVectors, encode: EncodeStates) -> EncodeStates:
    """Returns a function that does as `encode`, and calls it only for the states that are not known."""

    def encode_the_rest(states: Sequence[Any]) -> np.ndarray:
        found = [known.get(state) if isinstance(state, str) else None for state in states]
        rest = [state for state, vector in zip(states, found, strict=True) if vector is None]
        fresh = iter(encode(rest) if rest else ())
        return np.array([next(fresh) if vector is None else vector for vector in found])

    return encode_the_rest


def has_same_vectors(model: ResolvedModel, untrained: ResolvedModel) -> bool:
    """Whether the model gives every text the vector that the untrained encoder does."""
    own, other = (each.manifest.spec for each in (model, untrained))
    is_read_alike = (own.backbone, own.template, own.layers) == (other.backbone, other.template, other.layers)
    return is_read_alike and model.manifest.weights == "none" and model.manifest.precision != "int8"


def collect_vectors(predictions: Sequence[Prediction]) -> KnownVectors:
    return {
        each.state: each.vector
        for each in predictions
        if isinstance(each.state, str) and each.vector is not None
    }
