"""Vectors are reused only where encoding again would give the same ones."""

import numpy as np

from branchwise.artifacts.ref import BaseRef
from branchwise.lifecycle.encoded import has_same_vectors, reuse_vectors
from branchwise.loading.resolve import fetch_model


def test_only_unknown_states_are_encoded_and_the_order_is_kept():
    asked = []

    def encode(states):
        asked.append(states)
        return np.array([[len(state)] for state in states])

    reusing = reuse_vectors({"known": np.array([-1])}, encode)
    assert reusing(["new", "known", {"known": 1}, "known"]).tolist() == [[3], [-1], [1], [-1]]
    assert reusing(["known"]).tolist() == [[-1]]
    assert asked == [["new", {"known": 1}]]


def test_other_weights_layers_or_prefixes_give_other_vectors(backbone_of):
    untrained = fetch_model(BaseRef(str(backbone_of("bert"))))
    spec = untrained.manifest.spec
    prefixed = spec.template.model_copy(update={"state_prefix": "query: "})
    assert has_same_vectors(untrained.with_manifest(name="fitted"), untrained)
    for change in (
        {"weights": "adapter"},
        {"weights": "full"},
        {"precision": "int8"},
        {"spec": spec.model_copy(update={"layers": 1})},
        {"spec": spec.model_copy(update={"template": prefixed})},
        {"spec": spec.model_copy(update={"backbone": spec.backbone.model_copy(update={"name": "other"})})},
    ):
        assert not has_same_vectors(untrained.with_manifest(**change), untrained)
