"""A whole backbone for inference.

Shapes: T tokens, R read positions, E model width, G key heads, D head width.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.kernels import rms_norm
from branchwise.model.lanes import ONE_LANE, Lanes
from branchwise.model.tree.architectures import ARCHITECTURES
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.engine.layers import AttentionLayer, Layer, LinearLayer, norm_settings
from branchwise.model.tree.engine.products import Adapter
from branchwise.model.tree.pack import Pack
from branchwise.model.tree.recurrence import DeltaRule, Recurrence

Rate = tuple[str, ...]
"""Which of a backbone's RoPE tables a layer uses. It is empty if there is only one."""

Exchange = Callable[[int, Tensor], Tensor]
"""Takes an attention layer's number and its new keys and values (T, 2G, D), and puts the past before them."""


class Reach(NamedTuple):
    """How far a pass goes, and which states it returns beside the final ones."""

    taps: tuple[int, ...] = ()
    """Those after each of these numbers of layers, in rising order."""
    layers: int | None = None
    """It stops after so many, and the states that it has not reached mean nothing."""


WHOLE = Reach()


def fused_layers(backbone: Any, merged: Adapter, compute: Compute) -> Iterator[Layer]:
    """Empties `backbone` layer by layer, so that the weights are never held twice."""
    while backbone.layers:
        layer = backbone.layers.pop(0)
        kind = LinearLayer if hasattr(layer, "linear_attn") else AttentionLayer
        yield kind(layer, backbone.config, compute, not backbone.layers, merged)


class FusedBackbone:
    """A whole backbone for inference: its embeddings, fused layers, RoPE tables and final norm."""

    @torch.no_grad()
    def __init__(self, backbone: Any, merged: Adapter, num_positions: int, compute: Compute) -> None:
        """`merged` is the adapter that the weights of `backbone` hold."""
        config = backbone.config
        device = compute.device
        self.compute = compute
        self._embeddings = backbone.embed_tokens.to(device)
        self._embed = merged.embed
        self._norm = partial(rms_norm, *norm_settings(backbone.norm, config, device))
        self._layers = list(fused_layers(backbone, merged, compute))

        has_two_rates = ARCHITECTURES[config.model_type].has_two_rope_rates
        self._rates = [(kind,) for kind in config.layer_types] if has_two_rates else [()] * len(self._layers)
        self._turns = {}
        positions = torch.arange(num_positions)[None]
        if ARCHITECTURES[config.model_type].is_hybrid:  # it takes a time, a height and a width, for images
            positions = positions.expand(3, 1, -1)
        for rate in set(self._rates):
            cos, sin = backbone.rotary_emb(torch.empty(0), positions, *rate)
            self._turns[rate] = torch.complex(cos, sin)[0].chunk(2, dim=-1)[0].contiguous().to(device)
        self.dtype: torch.dtype = self._embeddings.weight.dtype
        attending = [layer for layer in self._layers if isinstance(layer, AttentionLayer)]
        self.key_value_shape = (len(attending), 2 * attending[0].key_heads, attending[0].width)
        self.conv_width: int = config.linear_conv_kernel_dim if len(attending) < len(self._layers) else 0
        """The width of the linear layers' convolution, or 0 if there are none."""

    def first_rule(self) -> DeltaRule:
        return next(layer.rule for layer in self._layers if isinstance(layer, LinearLayer))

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
        recurrence: Recurrence | None = None,
        lanes: Lanes = ONE_LANE,
        reach: Reach = WHOLE,
    ) -> Tensor:
        """Returns the states at the pack's read positions, side by side. A recurrence needs one lane."""

        def split_shares(hidden: Tensor, tokens: Tensor) -> list[_Share]:
            shares = []
            for rows in lanes.shares(len(tokens)):
                positions = pack.positions_T[tokens[rows]]
                turns = {rate: table[positions] for rate, table in self._turns.items()}
                shares.append(_Share(hidden[rows], turns, attention(pack, tokens[rows])))
            return shares

        # In bf16, the residual stream's large components would round away much of each layer's update.
        hidden = self._embed(self._embeddings, pack.tokens_T).float()
        shares = split_shares(hidden, torch.arange(len(hidden), device=hidden.device))
        attention_layers = count()
        tapped = []
        for done, (layer, rate) in enumerate(zip(self._layers, self._rates, strict=True)):
            if done in reach.taps:
                tapped.append(hidden[pack.reads_R])
            if done == reach.layers:
                hidden = hidden[pack.reads_R]
                break
            if isinstance(layer, LinearLayer):
                assert recurrence and len(shares) == 1
                hidden = layer(hidden, recurrence, pack.reads_R)
                continue
            assert isinstance(layer, AttentionLayer)
            new = lanes.map(partial(_project, layer, rate), shares)
            keys_values = exchange(next(attention_layers), torch.cat(new) if len(new) > 1 else new[0])
            if layer.is_last:
                hidden = hidden[pack.reads_R]
                shares = split_shares(hidden, pack.reads_R) if len(hidden) else []
            # Later rows see more keys, and the longest work should not start last.
            lanes.map(partial(_attend, layer, rate, keys_values), shares[::-1])
        final = self._norm(hidden)
        return (
            torch.cat([*tapped, *[final] * (len(reach.taps) - len(tapped) + 1)], 1) if reach.taps else final
        )


@dataclass
class _Share:
    """The rows of a pass that a lane takes at a time."""

    hidden: Tensor
    """A view of the pass's residual stream, which the layers change in place."""
    turns: dict[Rate, Tensor]
    tree: TreeAttention
    projected: Tensor | None = None


def _project(layer: AttentionLayer, rate: Rate, share: _Share) -> Tensor:
    """Returns the share's keys and values."""
    share.projected = layer.project(share.hidden, share.turns[rate])
    return share.projected[:, -2 * layer.key_heads :]


def _attend(layer: AttentionLayer, rate: Rate, keys_values: Tensor, share: _Share) -> None:
    layer.attend(share.hidden, share.projected, share.turns[rate], share.tree, keys_values)
