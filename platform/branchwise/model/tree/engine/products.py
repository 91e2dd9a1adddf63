"""How a layer's linear maps are stacked into a few products, and a LoRA laid out the same way."""

from collections.abc import Callable, Sequence
from operator import call
from typing import Any

import torch
from torch import Tensor

from branchwise.model.projection import read_update
from branchwise.model.tree.architectures import ARCHITECTURES

Product = tuple[Sequence[Any], Tensor | slice]
"""The linear maps that a product stacks, and the rows that it takes of them."""

_ALL = slice(None)


def pairing(head_width: int, config: Any) -> Tensor:
    """Returns an order of a head's components in which the two that RoPE turns together are neighbours."""
    is_partial = ARCHITECTURES[config.model_type].is_hybrid
    turned = (
        int(head_width * config.rope_parameters.get("partial_rotary_factor", 1)) if is_partial else head_width
    )
    return torch.cat([torch.arange(turned).view(2, -1).T.flatten(), torch.arange(turned, head_width)])


def _attention_products(attention: Any, config: Any, is_last: bool) -> dict[str, Product]:
    linears = attention.q_proj, attention.k_proj, attention.v_proj
    sizes = [linear.out_features for linear in linears]
    queries, keys, values = (
        rows.view(-1, attention.head_dim) for rows in torch.arange(sum(sizes)).split(sizes)
    )
    paired = pairing(attention.head_dim, config)
    if ARCHITECTURES[config.model_type].is_hybrid:  # each head's query is followed by its gate
        queries = torch.cat([queries[::2, paired], queries[1::2]])
    else:
        queries = queries[:, paired]
    keys_values = torch.cat([keys[:, paired], values])
    # In the last layer only the read positions ask, so its queries are projected apart.
    rows = (
        {"query": queries, "fused": keys_values} if is_last else {"fused": torch.cat([queries, keys_values])}
    )
    products: dict[str, Product] = {name: (linears, taken.flatten()) for name, taken in rows.items()}
    return products | {"output": ([attention.o_proj], _ALL)}


def list_products(layer: Any, config: Any, is_last: bool) -> dict[str, Product]:
    if hasattr(layer, "linear_attn"):
        mixer = layer.linear_attn
        inputs = [mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b]
        products: dict[str, Product] = {"fused": (inputs, _ALL), "output": ([mixer.out_proj], _ALL)}
    else:
        products = _attention_products(layer.self_attn, config, is_last)
    mlp = layer.mlp
    return products | {"gate_and_up": ([mlp.gate_proj, mlp.up_proj], _ALL), "down": ([mlp.down_proj], _ALL)}


def stacked(
    device: torch.device, linears: Sequence[Any], rows: Tensor | slice
) -> tuple[Tensor, Tensor | None]:
    """Returns a product's weight and bias."""
    # Moved first: a GPU joins and reorders them in a fraction of the time.
    weight = torch.cat([linear.weight.to(device) for linear in linears])[rows]
    if linears[0].bias is None:
        return weight, None
    return weight, torch.cat([linear.bias for linear in linears])[rows].to(device)


class Adapter:
    """What one version adds to a backbone: its LoRA, laid out like the fused products. It may be empty."""

    @torch.no_grad()
    def __init__(self, backbone: Any, embed: Callable[[Any, Tensor], Tensor] = call) -> None:
        """`embed` takes the backbone's embeddings and the tokens, as a head's does."""
        self.embed = embed
        self.updates: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}
        for number, layer in enumerate(backbone.layers):
            is_last = number == len(backbone.layers) - 1
            for name, (linears, rows) in list_products(layer, backbone.config, is_last).items():
                if any(hasattr(linear, "lora_A") for linear in linears):
                    downs, ups = zip(*map(read_update, linears), strict=True)
                    self.updates[number, name] = torch.cat(downs), torch.block_diag(*ups)[rows]
