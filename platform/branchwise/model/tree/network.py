"""The trainable token tree: a stock causal backbone under tree attention, and the head. No LM head."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from branchwise.model.compute import Compute
from branchwise.model.network import load_pretrained, read_config
from branchwise.model.probed import ProbedNetwork
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import BracketTemplate, ChatTemplate, JinjaTemplate, ModelSpec, Probe
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree import recurrence
from branchwise.model.tree.attention import TREE_ATTENTION, TreeAttention
from branchwise.model.tree.attention.blocked import BlockedTreeAttention
from branchwise.model.tree.attention.flex import FlexTreeAttention, bucket
from branchwise.model.tree.chunks import ChunkPlan
from branchwise.model.tree.foreign.heads import BracketHead, LabelHead
from branchwise.model.tree.head import CausalHead, TreeHead
from branchwise.model.tree.pack import lay_out
from branchwise.model.tree.probes import Probes, read_decisions
from branchwise.model.tree.reference import reference_logits
from branchwise.model.tree.render import list_questions, list_segments

ATTENTION: dict[str, type[TreeAttention]] = {"cpu": BlockedTreeAttention, "cuda": FlexTreeAttention}
_OUTPUT_EMBEDDINGS = "lm_head.weight"
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_LINEAR_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")


def _new_head(spec: ModelSpec, lm_head: nn.Linear, tokenizer: SafeTokenizer) -> CausalHead:
    if isinstance(spec.template, BracketTemplate):
        return BracketHead(lm_head, spec.template)
    if isinstance(spec.template, ChatTemplate):
        return LabelHead(lm_head, spec.template.num_rows)
    if isinstance(spec.template, JinjaTemplate):
        template = spec.template
        return LabelHead(lm_head, template.num_rows, template.label_tokens is not None, template.softcap)
    return TreeHead(lm_head, tokenizer)


class TreeNetwork(ProbedNetwork):
    """A stock transformers decoder that reads a whole batch as one packed token tree."""

    head: CausalHead
    _layers_path = "layers"

    def __init__(self, renderer: Renderer, weights: Path, compute: Compute) -> None:
        super().__init__(renderer, compute)
        spec = self.spec
        reads_labels = isinstance(spec.template, ChatTemplate | JinjaTemplate)
        causal_lm = load_pretrained(
            transformers.AutoModelForCausalLM,
            weights,
            may_lack=() if reads_labels else (_OUTPUT_EMBEDDINGS,),
            config=read_config(weights, spec.layers),
            dtype=compute.dtype,
            attn_implementation=TREE_ATTENTION,
        )
        self.backbone = causal_lm.get_decoder().requires_grad_(False)
        linear_layers = [layer.linear_attn for layer in self.backbone.layers if hasattr(layer, "linear_attn")]
        for layer in linear_layers:
            recurrence.install(layer)
        self._conv_width: int | None = linear_layers[0].conv_kernel_size if linear_layers else None
        self.lora_targets = _PROJECTIONS + (_LINEAR_PROJECTIONS if linear_layers else ())
        self.head = _new_head(spec, causal_lm.get_output_embeddings(), self.tokenizer)
        self.use_spec(spec)
        self.eval()

    def use_spec(self, spec: ModelSpec) -> None:
        super().use_spec(spec)
        if spec.set_attention and isinstance(self.head, TreeHead):
            self.head.add_set_attention()
        self.head.probes = Probes(spec.probes or (), self.head.probes.weights)

    @property
    def probe_weights(self) -> Sequence[Tensor]:
        return self.head.probes.weights

    def use_probes(self, probes: Sequence[Probe], weights: Sequence[Tensor]) -> None:
        self.head.probes.weights = weights
        self.use_spec(self.spec.model_copy(update={"probes": list(probes)}))

    def read_for_probes(self, layers: Sequence[int], batch: Sequence[Rendered]) -> Tensor:
        taps = self.head.probes.taps
        states_RW = self._read_layers(batch, (*layers, *taps))
        width = states_RW.shape[1] // (len(layers) + len(taps) + 1)
        tapped_RW, others_RW = states_RW.tensor_split([len(layers) * width], 1)
        states_QLE = read_decisions(tapped_RW, width, list_questions(batch), list_segments(batch))
        return torch.cat([states_QLE.flatten(1), self.apply_head(others_RW, batch)], 1)

    def run_backbone(self, embedded: Tensor, reads: Any, taps: Sequence[int], **inputs: Any) -> Tensor:
        """Returns the states at the reads: after each of those numbers of layers, and then the final ones."""
        output = self.backbone(
            inputs_embeds=embedded[None], use_cache=False, output_hidden_states=bool(taps), **inputs
        )
        depth = self.backbone.config.num_hidden_layers
        final = output.last_hidden_state
        layers = [output.hidden_states[tap] if tap < depth else final for tap in taps]
        return torch.cat([states[0, reads] for states in (*layers, final)], 1)

    def features(self, batch: Sequence[Rendered]) -> Tensor:
        return self._read_layers(batch, self.head.probes.taps)

    def _read_layers(self, batch: Sequence[Rendered], taps: Sequence[int]) -> Tensor:
        segments = list_segments(batch)
        pack, _ = lay_out(segments)
        attention = ATTENTION[self.device.type]
        if attention is FlexTreeAttention:
            pack = pack.padded(bucket(len(pack.tokens_T)), 0, len(pack.reads_R))
        pack = pack.to(self.device)
        plans: dict[str, Any] = {"tree": attention(pack)}
        if self._conv_width:
            plans["recurrence"] = recurrence.TreeRecurrence(
                ChunkPlan(segments, self._conv_width), self.device
            )
        embedded = self.head.embed(self.backbone.embed_tokens, pack.tokens_T)
        return self.run_backbone(embedded, pack.reads_R, taps, position_ids=pack.positions_T[None], **plans)

    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        return {segment.key: len(segment.reads) for segment in list_segments(batch) if segment.reads}

    def apply_head(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        return self.head.read(features, list_questions(batch), list_segments(batch))

    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        return reference_logits(self, list_questions(batch))

    def full_weights(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": parameter for name, parameter in super().full_weights().items()}
        if not any(parameter is self.head.vocabulary.weight for parameter in weights.values()):
            weights[_OUTPUT_EMBEDDINGS] = self.head.vocabulary.weight
        return weights

    def save_config(self, folder: Path) -> None:
        config = copy.deepcopy(self.backbone.config)
        config.tie_word_embeddings = _OUTPUT_EMBEDDINGS not in self.full_weights()
        config.save_pretrained(folder)
