"""A backbone's layers rebuilt for inference: the same arithmetic as transformers', in fewer steps.

Shapes: T tokens, S keys, R read positions, E model width, H query heads, G key heads, D head width.
"""

import copy
import math
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.kernels import Step, rms_norm
from branchwise.model.projection import Updated
from branchwise.model.tree.architectures import ARCHITECTURES
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.engine.products import Adapter, list_products, pairing, stacked
from branchwise.model.tree.recurrence import DeltaRule, Recurrence

# On CPU, larger temporaries leave the processor's cache and are paged in afresh for every layer.
_MLP_ROWS = 512


def norm_settings(module: Any, config: Any, device: torch.device) -> tuple[Tensor, float]:
    """Returns an RMS norm's weight and epsilon."""
    weight = module.weight.float() + ARCHITECTURES[config.model_type].norm_offset
    return weight.to(device), config.rms_norm_eps


def _unchanged(rows: Tensor) -> Tensor:
    return rows


class Layer:
    """What both kinds of decoder layer have: fused products, norms and the MLP."""

    @torch.no_grad()
    def __init__(self, layer: Any, config: Any, compute: Compute, is_last: bool, merged: Adapter) -> None:
        self._merged = merged
        self._dtype = layer.mlp.down_proj.weight.dtype
        self._device = compute.device
        self._kernels = kernels = compute.kernels()
        self.is_last = is_last
        self.activation = kernels.activation(layer.mlp.act_fn, is_gated=True)
        self.products = {
            name: kernels.projection(*stacked(compute.device, *parts))
            for name, parts in list_products(layer, config, is_last).items()
        }
        settings = partial(norm_settings, config=config, device=compute.device)
        self.before_attention = kernels.input_norm(*settings(layer.input_layernorm))
        # Gemma 3 also normalises each block's output, and gives "post_attention" that meaning.
        self.after_attention: Step = _unchanged
        self.after_mlp: Step = _unchanged
        if hasattr(layer, "pre_feedforward_layernorm"):
            self.after_attention = partial(rms_norm, *settings(layer.post_attention_layernorm))
            self.before_mlp = kernels.input_norm(*settings(layer.pre_feedforward_layernorm))
            self.after_mlp = partial(rms_norm, *settings(layer.post_feedforward_layernorm))
        else:
            self.before_mlp = kernels.input_norm(*settings(layer.post_attention_layernorm))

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
            inner = self.activation(products["gate_and_up"], self.before_mlp(rows))
            rows += self.after_mlp(products["down"](inner))
        return hidden


class AttentionLayer(Layer):
    """A layer in which a token attends to its ancestors."""

    @torch.no_grad()
    def __init__(self, layer: Any, config: Any, compute: Compute, is_last: bool, merged: Adapter) -> None:
        super().__init__(layer, config, compute, is_last, merged)
        attention = layer.self_attn
        architecture = ARCHITECTURES[config.model_type]
        self.query_heads = config.num_attention_heads
        self.key_heads = config.num_key_value_heads
        self.width = attention.head_dim
        self.scale = attention.scaling
        self.is_gated = architecture.is_hybrid
        window_holder = config if architecture.has_window_in_config else attention
        self.window: int | None = getattr(window_holder, "sliding_window", None)
        paired = pairing(self.width, config)

        def head_norm(name: str) -> Step | None:
            if not hasattr(attention, name):
                return None
            weight, epsilon = norm_settings(getattr(attention, name), config, compute.device)
            return partial(rms_norm, weight[paired], epsilon)

        self.query_norm = head_norm("q_norm")
        self.key_norm = head_norm("k_norm")

    def project(self, hidden: Tensor, turns: Tensor) -> Tensor:
        """Returns the rows' heads, of which the last 2G are the finished keys and the values."""
        projected = self.products["fused"](self.before_attention(hidden)).view(len(hidden), -1, self.width)
        self._position(projected, slice(-2 * self.key_heads, -self.key_heads), self.key_norm, turns)
        return projected

    def attend(
        self,
        hidden: Tensor,
        projected: Tensor | None,
        turns: Tensor,
        tree: TreeAttention,
        keys_values: Tensor,
    ) -> None:
        """Finishes the layer for some rows, in place. The last layer makes its own `projected`."""
        if projected is None:
            projected = self.products["query"](self.before_attention(hidden)).view(
                len(hidden), -1, self.width
            )
        self._position(projected, slice(self.query_heads), self.query_norm, turns)
        queries = projected[None, :, : self.query_heads].transpose(1, 2)
        keys, values = keys_values.transpose(0, 1)[None].chunk(2, dim=1)
        attended = tree(queries, keys, values, self.scale, self.window)[0]
        if self.is_gated:
            attended = attended * projected[:, self.query_heads : 2 * self.query_heads].sigmoid()
        self._finish(hidden, attended.flatten(1))

    def _position(self, heads: Tensor, chosen: slice, norm: Step | None, turns: Tensor) -> None:
        if norm:
            heads[:, chosen] = norm(heads[:, chosen])
        self._kernels.rotate(heads, chosen, turns)


class LinearLayer(Layer):
    """A hybrid's layer in which a token goes on from its parent's state."""

    @torch.no_grad()
    def __init__(self, layer: Any, config: Any, compute: Compute, is_last: bool, merged: Adapter) -> None:
        super().__init__(layer, config, compute, is_last, merged)
        mixer = layer.linear_attn
        self.rule = DeltaRule.build(mixer, compute.device)
        self._gated_norm = self._kernels.gated_norm(mixer.norm.to(compute.device))
        self._sizes = [mixer.conv_dim, mixer.value_dim, mixer.num_v_heads, mixer.num_v_heads]

    def __call__(self, hidden: Tensor, recurrence: Recurrence, reads: Tensor) -> Tensor:
        projected = self.products["fused"](self.before_attention(hidden))
        inputs, gates, decays, rates = projected.split(self._sizes, dim=1)
        read = recurrence(self.rule, inputs, decays, rates)
        if self.is_last:
            hidden = hidden[reads]
            if not len(hidden):
                return hidden
            read = read[reads]
            gates = gates[reads]
        return self._finish(hidden, self._gated_norm(read, gates.view_as(read)).flatten(1))
