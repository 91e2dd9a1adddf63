"""A backbone's layers rebuilt for inference: the same arithmetic as transformers', in fewer steps.

Shapes: T tokens, S keys, R read positions, E model width, H query heads, G key heads, D head width.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.projection import Updated
from branchwise.model.tree.architectures import ARCHITECTURES
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.engine.products import Adapter, pairing, products_of, projection
from branchwise.model.tree.recurrence import DeltaRule, TreeRecurrence

# On CPU, larger temporaries leave the processor's cache and are paged in afresh for every layer.
_MLP_ROWS = 512


class Norm:
    def __init__(
        self, module: Any, config: Any, device: torch.device, order: Tensor | slice = slice(None)
    ) -> None:
        weight = module.weight.float() + ARCHITECTURES[config.model_type].norm_offset
        self._weight = weight[order].to(device)
        self._epsilon = config.rms_norm_eps

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.rms_norm(inputs.float(), self._weight.shape, self._weight, self._epsilon)


def _rotate_in_place(heads: Tensor, turns: Tensor) -> None:
    """Applies RoPE as one complex product. The weights made the two of each pair neighbours."""
    heads = heads[..., : 2 * turns.shape[1]]
    exact = heads.float()
    torch.view_as_complex(exact.unflatten(-1, (-1, 2))).mul_(turns[:, None])
    if exact is not heads:
        heads.copy_(exact)


class Layer:
    """What both kinds of decoder layer have: fused products, norms and the MLP."""

    @torch.no_grad()
    def __init__(self, layer: Any, config: Any, device: torch.device, is_last: bool, merged: Adapter) -> None:
        self._merged = merged
        self._dtype = layer.mlp.down_proj.weight.dtype
        self._device = device
        self.is_last = is_last
        self.activation = layer.mlp.act_fn
        self.products: dict[str, Callable[[Tensor], Tensor]] = {
            name: projection(device, *parts) for name, parts in products_of(layer, config, is_last).items()
        }
        self.before_attention = Norm(layer.input_layernorm, config, device)
        # Gemma 3 also normalises each block's output, and gives "post_attention" that meaning.
        self.after_attention: Callable[[Tensor], Tensor] = torch.nn.Identity()
        self.after_mlp: Callable[[Tensor], Tensor] = torch.nn.Identity()
        self.before_mlp = Norm(layer.post_attention_layernorm, config, device)
        if hasattr(layer, "pre_feedforward_layernorm"):
            self.after_attention = self.before_mlp
            self.before_mlp = Norm(layer.pre_feedforward_layernorm, config, device)
            self.after_mlp = Norm(layer.post_feedforward_layernorm, config, device)

    def adapted(self, wanted: Adapter, number: int) -> Self:
        """Returns a view that adds the wanted adapter's update to each product, less the merged one's."""
        if wanted is self._merged:
            return self
        view = copy.copy(self)
        view.products = dict(self.products)
        for name, product in self.products.items():
            downs = []
            ups = []
            for adapter, sign in ((wanted, 1), (self._merged, -1)):
                if update := adapter.updates.get((number, name)):
                    downs.append(update[0])
                    ups.append(sign * update[1])
            if downs:
                down = torch.cat(downs)
                up = torch.cat(ups, 1)
                view.products[name] = Updated(
                    product, down.to(self._device, self._dtype), up.to(self._device, self._dtype)
                )
        return view

    def _finish(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        """Adds the mixer's output, and then the MLP's."""
        products = self.products
        hidden = hidden.add_(self.after_attention(products["output"](mixed)))
        num_chunks = math.ceil(len(hidden) / _MLP_ROWS) if hidden.is_cpu else 1
        for rows in hidden.tensor_split(num_chunks):
            gate, up = products["gate_and_up"](self.before_mlp(rows)).chunk(2, dim=1)
            rows += self.after_mlp(products["down"](self.activation(gate).mul_(up)))
        return hidden


class AttentionLayer(Layer):
    """A layer in which a token attends to its ancestors."""

    @torch.no_grad()
    def __init__(self, layer: Any, config: Any, device: torch.device, is_last: bool, merged: Adapter) -> None:
        super().__init__(layer, config, device, is_last, merged)
        attention = layer.self_attn
        architecture = ARCHITECTURES[config.model_type]
        self.key_heads = config.num_key_value_heads
        self.width = attention.head_dim
        self.scale = attention.scaling
        self.is_gated = architecture.is_hybrid
        window_holder = config if architecture.has_window_in_config else attention
        self.window: int | None = getattr(window_holder, "sliding_window", None)
        paired = pairing(self.width, config)

        def head_norm(name: str) -> Norm | None:
            return (
                Norm(getattr(attention, name), config, device, paired) if hasattr(attention, name) else None
            )

        self.query_norm = head_norm("q_norm")
        self.key_norm = head_norm("k_norm")

    def __call__(
        self, hidden: Tensor, turns: Tensor, tree: TreeAttention, with_past: Callable[[Tensor], Tensor]
    ) -> Tensor:
        normed = self.before_attention(hidden)
        projected = self.products["fused"](normed).unflatten(1, (-1, self.width))
        queries = projected[:, : -2 * self.key_heads]
        keys_values = projected[:, -2 * self.key_heads :]
        self._position(keys_values[:, : self.key_heads], self.key_norm, turns)
        keys, values = with_past(keys_values).transpose(0, 1)[None].chunk(2, dim=1)
        if self.is_last:
            hidden = hidden[tree.queries_Q]
            turns = turns[tree.queries_Q]
            if not len(hidden):
                return hidden
            queries = self.products["query"](normed[tree.queries_Q]).unflatten(1, (-1, self.width))
        if self.is_gated:
            queries, gates = queries.chunk(2, dim=1)
        self._position(queries, self.query_norm, turns)

        attended = tree(queries.transpose(0, 1)[None], keys, values, self.scale, self.window)[0]
        if self.is_gated:
            attended = attended * gates.sigmoid()
        return self._finish(hidden, attended.flatten(1))

    @staticmethod
    def _position(heads: Tensor, norm: Norm | None, turns: Tensor) -> None:
        if norm:
            heads.copy_(norm(heads))
        _rotate_in_place(heads, turns)


class LinearLayer(Layer):
    """A hybrid's layer in which a token goes on from its parent's state."""

    @torch.no_grad()
    def __init__(self, layer: Any, config: Any, device: torch.device, is_last: bool, merged: Adapter) -> None:
        super().__init__(layer, config, device, is_last, merged)
        mixer = layer.linear_attn
        self._rule = DeltaRule.of(mixer, device)
        self._gated_norm = mixer.norm.to(device)
        self._sizes = [mixer.conv_dim, mixer.value_dim, mixer.num_v_heads, mixer.num_v_heads]

    def __call__(self, hidden: Tensor, recurrence: TreeRecurrence, reads: Tensor) -> Tensor:
        projected = self.products["fused"](self.before_attention(hidden))
        inputs, gates, decays, rates = projected.split(self._sizes, dim=1)
        read = recurrence(self._rule, inputs, decays, rates)
        if self.is_last:
            hidden = hidden[reads]
            if not len(hidden):
                return hidden
            read = read[reads]
            gates = gates[reads]
        return self._finish(hidden, self._gated_norm(read, gates.view_as(read)).flatten(1))
