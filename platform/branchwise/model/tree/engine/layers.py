"""The backbone rebuilt for inference: the same arithmetic as transformers', in fewer and larger steps.

Shapes: T tokens, S keys, R read positions, E model width, H query heads, G key heads, D head width.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.projection import Projection, Updated
from branchwise.model.tree.architectures import ARCHITECTURES
from branchwise.model.tree.attention import TreeAttention
from branchwise.model.tree.pack import Pack

# On CPU, larger temporaries leave the processor's cache and are paged in afresh for every layer.
_MLP_ROWS = 512

Exchange = Callable[[int, Tensor], Tensor]
"""Takes a layer's number and its new keys and values (T, 2G, D), and puts the past before them."""


class _Norm:
    def __init__(
        self, module: Any, config: Any, device: torch.device, order: Tensor | slice = slice(None)
    ) -> None:
        weight = module.weight.float() + ARCHITECTURES[config.model_type].norm_offset
        self._weight = weight[order].to(device)
        self._epsilon = config.rms_norm_eps

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.rms_norm(inputs.float(), self._weight.shape, self._weight, self._epsilon)


def _pairing(width: int) -> Tensor:
    return torch.arange(width).view(2, -1).T.flatten()


def _products(layer: Any, config: Any, is_last: bool) -> dict[str, tuple[Sequence[Any], Tensor | slice]]:
    """Returns, for each fused product of a layer, the linear maps that it stacks and the rows it takes."""
    attention = layer.self_attn
    mlp = layer.mlp
    heads = config.num_attention_heads
    key_heads = config.num_key_value_heads
    rows = torch.arange((heads + 2 * key_heads) * attention.head_dim).view(-1, attention.head_dim)
    rows[:-key_heads] = rows[:-key_heads, _pairing(attention.head_dim)]
    linears = attention.q_proj, attention.k_proj, attention.v_proj
    products: dict[str, tuple[Sequence[Any], Tensor | slice]] = {}
    if is_last:
        # In the last layer only the read positions ask, so its queries are projected apart.
        products["query"] = linears, rows[:heads].flatten()
        rows = rows[heads:]
    return products | {
        "fused": (linears, rows.flatten()),
        "output": ([attention.o_proj], slice(None)),
        "gate_and_up": ([mlp.gate_proj, mlp.up_proj], slice(None)),
        "down": ([mlp.down_proj], slice(None)),
    }


def _projection(device: torch.device, linears: Sequence[Any], rows: Tensor | slice) -> Projection:
    # Moved first: a GPU joins and reorders them in a fraction of the time.
    weight = torch.cat([linear.weight.to(device) for linear in linears])[rows]
    if linears[0].bias is None:
        return Projection(weight, None)
    bias = torch.cat([linear.bias for linear in linears])[rows].to(device)
    return Projection(weight, bias)


class Adapter:
    """A backbone's LoRA, laid out like the fused products. It may be empty."""

    @torch.no_grad()
    def __init__(self, backbone: Any) -> None:
        self.updates: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}
        for number, layer in enumerate(backbone.layers):
            is_last = number == len(backbone.layers) - 1
            for name, (linears, rows) in _products(layer, backbone.config, is_last).items():
                if hasattr(linears[0], "lora_A"):
                    down = torch.cat([linear.lora_A.default.weight for linear in linears])
                    ups = (linear.lora_B.default.weight * linear.scaling["default"] for linear in linears)
                    self.updates[number, name] = down, torch.block_diag(*ups)[rows]


def _rotate_in_place(heads: Tensor, turns: Tensor) -> None:
    """Applies RoPE as one complex product. The weights made its pairs, i and i + D/2, neighbours."""
    exact = heads.float()
    torch.view_as_complex(exact.unflatten(-1, (-1, 2))).mul_(turns[:, None])
    if exact is not heads:
        heads.copy_(exact)


class Layer:
    """One decoder layer, with its linear maps fused into a few products."""

    @torch.no_grad()
    def __init__(self, layer: Any, config: Any, device: torch.device, is_last: bool, merged: Adapter) -> None:
        attention = layer.self_attn
        mlp = layer.mlp
        self._merged = merged
        self._dtype = mlp.down_proj.weight.dtype
        self._device = device
        self.key_heads = config.num_key_value_heads
        self.width = attention.head_dim
        self.is_last = is_last
        self.scale = attention.scaling
        window_holder = config if ARCHITECTURES[config.model_type].has_window_in_config else attention
        self.window: int | None = getattr(window_holder, "sliding_window", None)
        self.activation = mlp.act_fn

        self.products: dict[str, Callable[[Tensor], Tensor]] = {
            name: _projection(device, *parts) for name, parts in _products(layer, config, is_last).items()
        }

        paired = _pairing(self.width)

        def head_norm(name: str) -> _Norm | None:
            return (
                _Norm(getattr(attention, name), config, device, paired) if hasattr(attention, name) else None
            )

        self.query_norm = head_norm("q_norm")
        self.key_norm = head_norm("k_norm")
        self.before_attention = _Norm(layer.input_layernorm, config, device)
        # Gemma 3 also normalises each block's output, and gives "post_attention" that meaning.
        self.after_attention: Callable[[Tensor], Tensor] = torch.nn.Identity()
        self.after_mlp: Callable[[Tensor], Tensor] = torch.nn.Identity()
        self.before_mlp = _Norm(layer.post_attention_layernorm, config, device)
        if hasattr(layer, "pre_feedforward_layernorm"):
            self.after_attention = self.before_mlp
            self.before_mlp = _Norm(layer.pre_feedforward_layernorm, config, device)
            self.after_mlp = _Norm(layer.post_feedforward_layernorm, config, device)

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

    def __call__(
        self, hidden: Tensor, turns: Tensor, tree: TreeAttention, with_past: Callable[[Tensor], Tensor]
    ) -> Tensor:
        normed = self.before_attention(hidden)
        products = self.products
        projected = products["fused"](normed).unflatten(1, (-1, self.width))
        queries = projected[:, : -2 * self.key_heads]
        keys_values = projected[:, -2 * self.key_heads :]
        self._position(keys_values[:, : self.key_heads], self.key_norm, turns)
        keys, values = with_past(keys_values).transpose(0, 1)[None].chunk(2, dim=1)
        if self.is_last:
            hidden = hidden[tree.queries_Q]
            turns = turns[tree.queries_Q]
            if not len(hidden):
                return hidden
            queries = products["query"](normed[tree.queries_Q]).unflatten(1, (-1, self.width))
        self._position(queries, self.query_norm, turns)

        attended = tree(queries.transpose(0, 1)[None], keys, values, self.scale, self.window)[0].flatten(1)
        hidden = hidden.add_(self.after_attention(products["output"](attended)))
        num_chunks = math.ceil(len(hidden) / _MLP_ROWS) if hidden.is_cpu else 1
        for rows in hidden.tensor_split(num_chunks):
            gate, up = products["gate_and_up"](self.before_mlp(rows)).chunk(2, dim=1)
            rows += self.after_mlp(products["down"](self.activation(gate).mul_(up)))
        return hidden

    @staticmethod
    def _position(heads: Tensor, norm: _Norm | None, turns: Tensor) -> None:
        if norm:
            heads.copy_(norm(heads))
        _rotate_in_place(heads, turns)


def fused_layers(backbone: Any, merged: Adapter, device: torch.device) -> Iterator[Layer]:
    """Empties `backbone` layer by layer, so that the weights are never held twice."""
    while backbone.layers:
        layer = backbone.layers.pop(0)
        yield Layer(layer, backbone.config, device, not backbone.layers, merged)


class FusedBackbone:
    """A whole backbone for inference: its embeddings, fused layers, RoPE tables and final norm."""

    @torch.no_grad()
    def __init__(self, backbone: Any, merged: Adapter, num_positions: int, device: torch.device) -> None:
        """`merged` is the adapter that the weights of `backbone` hold."""
        config = backbone.config
        self._embed = backbone.embed_tokens.to(device)
        self._norm = _Norm(backbone.norm, config, device)
        self._layers = list(fused_layers(backbone, merged, device))

        has_two_rates = ARCHITECTURES[config.model_type].has_two_rope_rates
        self._rates = [(kind,) for kind in config.layer_types] if has_two_rates else [()] * len(self._layers)
        self._turns = {}
        for rate in set(self._rates):
            cos, sin = backbone.rotary_emb(torch.empty(0), torch.arange(num_positions)[None], *rate)
            self._turns[rate] = torch.complex(cos, sin)[0].chunk(2, dim=-1)[0].contiguous().to(device)
        self.dtype: torch.dtype = self._embed.weight.dtype
        self.key_value_shape = (len(self._layers), 2 * self._layers[0].key_heads, self._layers[0].width)

    def replace_layer(self, number: int, layer: Layer) -> None:
        self._layers[number] = layer

    def adapted(self, wanted: Adapter) -> Self:
        """Returns a view for the wanted adapter on the same weights, whichever each layer has merged."""
        view = copy.copy(self)
        view._layers = [layer.adapted(wanted, number) for number, layer in enumerate(self._layers)]
        return view

    def __call__(self, pack: Pack, attention: type[TreeAttention], exchange: Exchange) -> Tensor:
        """Returns the final states at the pack's read positions (R, E)."""
        turns = {rate: table[pack.positions_T] for rate, table in self._turns.items()}
        everywhere = attention(pack)
        at_reads = attention(pack, pack.reads_R)
        # In bf16, the residual stream's large components would round away much of each layer's update.
        hidden = self._embed(pack.tokens_T).float()
        for number, (layer, rate) in enumerate(zip(self._layers, self._rates, strict=True)):
            hidden = layer(
                hidden, turns[rate], at_reads if layer.is_last else everywhere, partial(exchange, number)
            )
        return self._norm(hidden)
