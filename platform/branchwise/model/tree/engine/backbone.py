"""A whole backbone for inference.

Shapes: T tokens, R read positions, E model width, G key heads, D head width.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor

from branchwise.model.tree.architectures import ARCHITECTURES
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.engine.layers import AttentionLayer, Layer, LinearLayer, Norm
from branchwise.model.tree.engine.products import Adapter
from branchwise.model.tree.pack import Pack
from branchwise.model.tree.recurrence import TreeRecurrence

Exchange = Callable[[int, Tensor], Tensor]
"""Takes an attention layer's number and its new keys and values (T, 2G, D), and puts the past before them."""


def fused_layers(backbone: Any, merged: Adapter, device: torch.device) -> Iterator[Layer]:
    """Empties `backbone` layer by layer, so that the weights are never held twice."""
    while backbone.layers:
        layer = backbone.layers.pop(0)
        kind = LinearLayer if hasattr(layer, "linear_attn") else AttentionLayer
        yield kind(layer, backbone.config, device, not backbone.layers, merged)


class FusedBackbone:
    """A whole backbone for inference: its embeddings, fused layers, RoPE tables and final norm."""

    @torch.no_grad()
    def __init__(self, backbone: Any, merged: Adapter, num_positions: int, device: torch.device) -> None:
        """`merged` is the adapter that the weights of `backbone` hold."""
        config = backbone.config
        self._embeddings = backbone.embed_tokens.to(device)
        self._embed = merged.embed
        self._norm = Norm(backbone.norm, config, device)
        self._layers = list(fused_layers(backbone, merged, device))

        has_two_rates = ARCHITECTURES[config.model_type].has_two_rope_rates
        self._rates = [(kind,) for kind in config.layer_types] if has_two_rates else [()] * len(self._layers)
        self._turns = {}
        for rate in set(self._rates):
            cos, sin = backbone.rotary_emb(torch.empty(0), torch.arange(num_positions)[None], *rate)
            self._turns[rate] = torch.complex(cos, sin)[0].chunk(2, dim=-1)[0].contiguous().to(device)
        self.dtype: torch.dtype = self._embeddings.weight.dtype
        attending = [layer for layer in self._layers if isinstance(layer, AttentionLayer)]
        self.key_value_shape = (len(attending), 2 * attending[0].key_heads, attending[0].width)
        self.conv_width: int = config.linear_conv_kernel_dim if len(attending) < len(self._layers) else 0
        """The width of the linear layers' convolution, or 0 if there are none."""

    def replace_layer(self, number: int, layer: Layer) -> None:
        self._layers[number] = layer

    def adapted(self, wanted: Adapter) -> Self:
        """Returns a view for the wanted adapter on the same weights, whichever each layer has merged."""
        view = copy.copy(self)
        view._embed = wanted.embed
        view._layers = [layer.adapted(wanted, number) for number, layer in enumerate(self._layers)]
        return view

    def __call__(
        self,
        pack: Pack,
        attention: type[TreeAttention],
        exchange: Exchange,
        recurrence: TreeRecurrence | None = None,
    ) -> Tensor:
        """Returns the final states at the pack's read positions (R, E)."""
        turns = {rate: table[pack.positions_T] for rate, table in self._turns.items()}
        everywhere = attention(pack)
        at_reads = attention(pack, pack.reads_R)
        # In bf16, the residual stream's large components would round away much of each layer's update.
        hidden = self._embed(self._embeddings, pack.tokens_T).float()
        attention_layers = count()
        for layer, rate in zip(self._layers, self._rates, strict=True):
            if isinstance(layer, AttentionLayer):
                tree = at_reads if layer.is_last else everywhere
                hidden = layer(hidden, turns[rate], tree, partial(exchange, next(attention_layers)))
            else:
                assert isinstance(layer, LinearLayer) and recurrence
                hidden = layer(hidden, recurrence, pack.reads_R)
        return self._norm(hidden)
