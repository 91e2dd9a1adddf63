"""An encoder's layers over a pack. Training calls the stock model's own modules, and an engine fuses them.

There is no dropout, so that workers and resumes change nothing.

Shapes: T tokens, E model width, H heads, D head width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from branchwise.model import graphs
from branchwise.model.compute import Compute
from branchwise.model.encoder.architectures import ARCHITECTURES, first_position
from branchwise.model.encoder.attention import MAX_DENSE_TOKENS, DensePack, SequencePack, find_types
from branchwise.model.kernels import Activation, Kernels, activate
from branchwise.model.projection import Updated, read_update

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class EncoderLayer:
    """One transformer layer, as the maps that it is made of."""

    num_heads: int
    query_key_value: Sequence[Map]
    output: Map
    attention_norm: Map
    up: Map
    activation: Map
    down: Map
    feed_forward_norm: Map
    is_pre_norm: bool = False
    is_gated: bool = False
    fused_activation: Activation | None = None

    def __call__(self, states_TE: Tensor, attend: Map, reads: Tensor | None = None) -> Tensor:
        """Returns every token's new state, or only those at `reads`."""
        inputs_TE = self.attention_norm(states_TE) if self.is_pre_norm else states_TE
        parts = [project(inputs_TE) for project in self.query_key_value]
        projected = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        mixed_TE = attend(projected.view(len(projected), 3, self.num_heads, -1))
        if reads is not None:
            states_TE = states_TE[reads]
            mixed_TE = mixed_TE[reads]
        states_TE = states_TE + self.output(mixed_TE)
        if self.is_pre_norm:
            return states_TE + self._feed_forward(self.feed_forward_norm(states_TE))
        states_TE = self.attention_norm(states_TE)
        return self.feed_forward_norm(states_TE + self._feed_forward(states_TE))

    def _feed_forward(self, inputs_TE: Tensor) -> Tensor:
        if self.fused_activation:
            return self.down(self.fused_activation(self.up, inputs_TE))
        return self.down(activate(self.activation, self.is_gated, self.up, inputs_TE))

    def fused(self, kernels: Kernels) -> Self:
        """Returns it for inference: one product for queries, keys and values, and every weight prepacked."""
        linears: Any = [*self.query_key_value, self.output, self.up, self.down]
        # On a CPU an unmerged adapter stays in fp32, in which stored versions were judged.
        if linears[0].weight.is_cpu and not all(isinstance(linear, nn.Linear) for linear in linears):
            return self
        return replace(
            self,
            query_key_value=[_projection(kernels, *linears[:-3])],
            output=_projection(kernels, linears[-3]),
            up=_projection(kernels, linears[-2]),
            down=_projection(kernels, linears[-1]),
            attention_norm=_plain(self.attention_norm),
            feed_forward_norm=_plain(self.feed_forward_norm),
            fused_activation=kernels.activation(self.activation, self.is_gated),
        )


def _projection(kernels: Kernels, *linears: nn.Linear) -> Map:
    weight = torch.cat([linear.weight.detach() for linear in linears])
    bias = None if linears[0].bias is None else torch.cat([linear.bias.detach() for linear in linears])
    product = kernels.projection(weight, bias)
    if all(isinstance(linear, nn.Linear) for linear in linears):
        return product
    downs, ups = (
        [part.to(weight) for part in parts] for parts in zip(*map(read_update, linears), strict=True)
    )
    return Updated(product, torch.cat(downs), torch.block_diag(*ups))


def _plain(norm: Map) -> Map:
    """For a short request, calling a module takes longer than its arithmetic."""
    if not isinstance(norm, nn.LayerNorm):
        return norm
    settings = (norm.normalized_shape, norm.weight, norm.bias, norm.eps)
    return lambda states_TE: torch.layer_norm(states_TE, *settings)


class LayerStack:
    """A stock encoder's embeddings and layers, which compute a pack as the model would each sequence."""

    pack: type[SequencePack] = SequencePack
    """The kind of pack that it takes."""
    _whole: Callable[[SequencePack, Tensor | None], Tensor] | None = None
    """What computes it all, in place of the layers."""
    captured: graphs.Graphs | None = None
    """Its small passes on a GPU, once it is fused."""

    def __init__(
        self, stock: Any, recomputes: bool = False, taps: Sequence[int] = (), separator: int | None = None
    ) -> None:
        """`recomputes` turns on gradient checkpointing. `taps` are layers whose inputs it also returns.

        Tokens after a sequence's first `separator` have the second type.
        """
        self._separator = separator
        self.taps = taps
        self._stock = stock
        self._config = stock.config
        self._recomputes = recomputes
        self._dense_biases: dict[int, Tensor] = {}
        self._architecture = architecture = ARCHITECTURES[stock.config.model_type]
        names = ("output", "attention_norm", "up", "activation", "down", "feed_forward_norm")
        self._layers = [
            EncoderLayer(
                stock.config.num_attention_heads,
                [layer.get_submodule(path) for path in architecture.query_key_value],
                **{name: attrgetter(getattr(architecture, name))(layer) for name in names},
                is_pre_norm=architecture.is_modern,
                is_gated=architecture.is_modern,
            )
            for layer in stock.get_submodule(architecture.layers)
        ]

    def fuse(self, compute: Compute) -> None:
        """Rebuilds the layers for inference, and takes them from the stock model so as to hold one copy."""
        del self._stock.get_submodule(self._architecture.layers)[:]
        if compute.device.type in graphs.CAPTURERS:
            self.captured = graphs.Graphs(compute.device, compute.dtype)
        # An encoder's warm-up meets too few shapes to compile for them all.
        kernels = Kernels() if compute.is_gpu else compute.kernels()
        if compute.is_int8:
            from branchwise.model.encoder.ordered import OrderedPack, PostNormStack  # they need numba

            self.pack = OrderedPack
            if PostNormStack.can_run(self._layers):
                fused = [layer.fused(kernels) for layer in self._layers]
                self._whole = PostNormStack(self._stock, self._layers, fused, self.taps, self._separator)
                self._layers.clear()
        for number, layer in enumerate(self._layers):
            self._layers[number] = layer.fused(kernels)

    def __call__(self, pack: SequencePack, reads: Tensor | None = None) -> Tensor:
        """Returns every token's final state, after its tapped ones, side by side.

        With no taps, `reads` may name the only tokens for which the last layer is finished.
        """
        if self._whole:
            return self._whole(pack, reads)
        count = len(pack.tokens_T)
        if self.captured is not None and self.captured.is_on and count <= MAX_DENSE_TOKENS:
            columns_3T = pack.padded()
            plain = partial(self._run, pack)
            states_TE = self.captured.run(self._run_dense, columns_3T, columns_3T.shape, count, plain)
            return states_TE if reads is None else states_TE[reads]
        return self._run(pack, reads)

    def _run_dense(self, columns_3T: Tensor) -> Tensor:
        return self._run(DensePack(columns_3T))

    def _run(self, pack: SequencePack | DensePack, reads: Tensor | None = None) -> Tensor:
        states_TE = self._embed(pack)
        attentions = self._attentions(pack, states_TE)
        tapped = []
        for number, (layer, attend) in enumerate(zip(self._layers, attentions, strict=True)):
            if number in self.taps:
                tapped.append(states_TE)
            layer_reads = reads if layer is self._layers[-1] else None
            if self._recomputes and torch.is_grad_enabled():
                states_TE = checkpoint(layer, states_TE, attend, layer_reads, use_reentrant=False)
            else:
                states_TE = layer(states_TE, attend, layer_reads)
        states_TE = self._stock.final_norm(states_TE) if self._architecture.is_modern else states_TE
        return torch.cat([*tapped, states_TE], 1) if tapped else states_TE

    def _embed(self, pack: SequencePack | DensePack) -> Tensor:
        if self._architecture.is_modern:
            return self._stock.embeddings(input_ids=pack.tokens_T[None])[0]
        positions_T = pack.positions_T + first_position(self._config)
        inputs = {"input_ids": pack.tokens_T[None], "position_ids": positions_T[None]}
        if self._separator is not None:
            inputs["token_type_ids"] = find_types(pack, self._separator)[None]
        return self._stock.embeddings(**inputs)[0]

    def _attentions(self, pack: SequencePack | DensePack, states_TE: Tensor) -> list[Map]:
        """Returns each layer's attention."""
        if self._architecture.is_modern:
            kinds = self._config.layer_types
            by_kind = {kind: self._rotary_attention(pack, states_TE, kind) for kind in set(kinds)}
            return [by_kind[kind] for kind in kinds]
        bias_1HLL = None
        if self._architecture.has_relative_bias:
            bias_1HLL = self._dense_biases.get(pack.longest)
            if bias_1HLL is None:
                bias_1HLL = self._stock.encoder.compute_position_bias(states_TE[None, : pack.longest])
            if isinstance(pack, DensePack):  # it is made on the host, which a graph cannot do
                self._dense_biases[pack.longest] = bias_1HLL
        return [partial(pack.attend, bias_1HLL=bias_1HLL)] * len(self._layers)

    def _rotary_attention(self, pack: SequencePack | DensePack, states_TE: Tensor, kind: str) -> Map:
        angles = self._stock.rotary_emb(states_TE.float(), pack.positions_T[None], kind)
        cos_T11D, sin_T11D = (angle[0, :, None, None] for angle in angles)
        reach = self._config.sliding_window if kind == "sliding_attention" else None

        def attend(projected_T3HD: Tensor) -> Tensor:
            turned_T2HD, value_T1HD = projected_T3HD.split([2, 1], 1)
            first, second = turned_T2HD.chunk(2, -1)
            turned_T2HD = turned_T2HD * cos_T11D + torch.cat([-second, first], -1) * sin_T11D
            return pack.attend(torch.cat([turned_T2HD.to(value_T1HD.dtype), value_T1HD], 1), reach=reach)

        return attend
