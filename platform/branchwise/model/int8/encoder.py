"""A whole BERT-like encoder in int8, from tokens to final states, with one call for each layer.

Shapes: T tokens, E model width, H heads, L the longest sequence.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from branchwise.model.int8.attention import NO_WINDOW, attend
from branchwise.model.int8.products import Int8Weights
from branchwise.model.int8.rows import LayerNormWeights, add_and_norm, project, project_and_activate, quantise
from branchwise.model.int8.vectors import kernel


class PostNormWeights(NamedTuple):
    """A layer whose norms follow its sums."""

    num_heads: int
    query_key_value: Int8Weights
    output: Int8Weights
    attention_norm: LayerNormWeights
    up: Int8Weights
    curve: ndarray
    down: Int8Weights
    feed_forward_norm: LayerNormWeights


@kernel
def embed(
    tokens_T: ndarray, positions_T: ndarray, by_token: ndarray, by_position: ndarray, norm: LayerNormWeights
) -> ndarray:
    states_TE = by_token[tokens_T]
    add_and_norm(states_TE, by_position[positions_T], norm)
    return states_TE


@kernel
def run_layer(
    states_TE: ndarray, layout: tuple[ndarray, ...], bias_HLL: ndarray, layer: PostNormWeights
) -> None:
    """Changes the states in place. `layout` is what `attend` takes of a pack."""
    rows, width = states_TE.shape
    head_width = width // layer.num_heads
    heads = project(quantise(states_TE), layer.query_key_value).reshape(rows, 3, layer.num_heads, head_width)
    rows_T, positions_T, first_T, end_T, _ = layout
    mixed = attend(
        heads[:, 0], heads[:, 1], heads[:, 2], rows_T, positions_T, first_T, end_T, positions_T,
        np.float64(head_width) ** -0.5, NO_WINDOW, bias_HLL,
    )  # fmt: skip
    add_and_norm(states_TE, project(quantise(mixed.reshape(rows, width)), layer.output), layer.attention_norm)
    inner = project_and_activate(quantise(states_TE), layer.up, layer.curve, False)
    add_and_norm(states_TE, project(inner, layer.down), layer.feed_forward_norm)
