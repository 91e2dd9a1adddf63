"""An encoder in int8: its packs, in which each token sums its own keys in order, and its fused stack.

Shapes: T tokens, L the longest sequence, H heads, D head width, E = H * D.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from branchwise.model.encoder.architectures import ARCHITECTURES, first_position
from branchwise.model.encoder.attention import SequencePack, find_types
from branchwise.model.int8.attention import NO_BIAS, NO_WINDOW, attend
from branchwise.model.int8.encoder import PostNormWeights, embed, run_layer
from branchwise.model.int8.kernels import as_array, find_curve
from branchwise.model.int8.rows import LayerNormWeights
from branchwise.model.tokenizer import Tokens


class OrderedPack(SequencePack):
    """A pack whose attention rounds the same whatever else it holds. It has no backward pass."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device) -> None:
        super().__init__(sequences, device)
        _, positions_T, owners_T = self.columns_3T
        ends = self.starts + self._lengths
        self.layout = (
            np.arange(len(owners_T)),
            positions_T,
            self.starts[owners_T],
            ends[owners_T],
            positions_T,
        )

    def attend(
        self, projected_T3HD: Tensor, bias_1HLL: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        queries_THD, keys_THD, values_THD = projected_T3HD.numpy().swapaxes(0, 1)
        scale = queries_THD.shape[-1] ** -0.5
        window = NO_WINDOW if reach is None else reach + 1
        bias_HLL = NO_BIAS if bias_1HLL is None else bias_1HLL.numpy()[0]
        mixed_THD = attend(queries_THD, keys_THD, values_THD, *self.layout, scale, window, bias_HLL)
        return torch.from_numpy(mixed_THD.reshape(len(mixed_THD), -1))


def _norm(module: Any) -> LayerNormWeights:
    return LayerNormWeights(as_array(module.weight), as_array(module.bias), module.eps)


class PostNormStack:
    """A BERT-like encoder that leaves Python once for each layer, so lanes seldom wait for its lock."""

    def __init__(
        self,
        stock: Any,
        layers: Sequence[Any],
        fused: Sequence[Any],
        taps: Sequence[int],
        separator: int | None,
    ) -> None:
        """`layers` hold the stock model's modules, and `fused` the same layers' int8 projections."""
        self._taps = taps
        self._separator = separator
        embeddings = stock.embeddings
        by_position = embeddings.position_embeddings.weight[first_position(stock.config) :]
        self._context = len(by_position)
        if hasattr(embeddings, "token_type_embeddings"):  # each type gets all the positions, in turn
            by_type = embeddings.token_type_embeddings.weight[: 1 if separator is None else 2]
            by_position = (by_position + by_type[:, None]).flatten(0, 1)
        by_token = embeddings.word_embeddings.weight
        self._embeddings = (as_array(by_token), as_array(by_position), _norm(embeddings.LayerNorm))
        has_bias = ARCHITECTURES[stock.config.model_type].has_relative_bias
        self._position_bias = stock.encoder.compute_position_bias if has_bias else None
        self._layers = [
            PostNormWeights(
                layer.num_heads,
                products.query_key_value[0].weights,
                products.output.weights,
                _norm(layer.attention_norm),
                products.up.weights,
                cast(np.ndarray, find_curve(layer.activation)),
                products.down.weights,
                _norm(layer.feed_forward_norm),
            )
            for layer, products in zip(layers, fused, strict=True)
        ]

    @staticmethod
    def can_run(layers: Sequence[Any]) -> bool:
        return all(not layer.is_pre_norm and find_curve(layer.activation) is not None for layer in layers)

    def __call__(self, pack: Any, reads: Tensor | None) -> Tensor:
        tokens_T, positions_T, _ = pack.columns_3T
        if self._separator is not None:
            positions_T = positions_T + self._context * find_types(pack, self._separator).numpy()
        states_TE = embed(tokens_T, positions_T, *self._embeddings)
        bias_HLL = NO_BIAS
        if self._position_bias:
            bias_HLL = as_array(self._position_bias(torch.from_numpy(states_TE[None, : pack.longest]))[0])
        all_TLE = np.empty((len(states_TE), len(self._taps) + 1, states_TE.shape[1]), np.float32)
        for number, layer in enumerate(self._layers):
            if number in self._taps:
                all_TLE[:, self._taps.index(number)] = states_TE
            run_layer(states_TE, pack.layout, bias_HLL, layer)
        if not self._taps:
            states = torch.from_numpy(states_TE)
            return states if reads is None else states[reads]
        all_TLE[:, -1] = states_TE
        return torch.from_numpy(all_TLE.reshape(len(all_TLE), -1))
