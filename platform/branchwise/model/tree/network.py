"""The trainable token tree: a stock causal backbone under tree attention, and the head. No LM head."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from branchwise.model.compute import Compute
from branchwise.model.network import Network
from branchwise.model.rendering import Rendered
from branchwise.model.spec import ModelSpec
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.attention import TREE_ATTENTION, TreeAttention
from branchwise.model.tree.attention.blocked import BlockedTreeAttention
from branchwise.model.tree.attention.flex import FlexTreeAttention, bucket
from branchwise.model.tree.head import TreeHead
from branchwise.model.tree.pack import index_reads, lay_out
from branchwise.model.tree.reference import reference_logits
from branchwise.model.tree.render import TreeRenderer, questions_of, segments_of

ATTENTION: dict[str, type[TreeAttention]] = {"cpu": BlockedTreeAttention, "cuda": FlexTreeAttention}
_OUTPUT_EMBEDDINGS = "lm_head.weight"


class TreeNetwork(Network):
    """A stock transformers decoder that reads a whole batch as one packed token tree."""

    head: TreeHead
    lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

    def __init__(self, spec: ModelSpec, tokenizer: SafeTokenizer, weights: Path, compute: Compute) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.compute = compute
        with torch.random.fork_rng([]):  # how it was loaded must not change the new weights that follow
            causal_lm = transformers.AutoModelForCausalLM.from_pretrained(
                str(weights),
                local_files_only=True,
                dtype=compute.dtype,
                attn_implementation=TREE_ATTENTION,
                use_safetensors=True,
                # Or, with the weights on a GPU, transformers downloads code chosen for inference only.
                use_kernels=False,
            )
        self.backbone = causal_lm.get_decoder().requires_grad_(False)
        self.head = TreeHead(causal_lm.get_output_embeddings(), tokenizer)
        self.use_spec(spec)
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.head.yes_no_tokens.device

    def use_spec(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.renderer = TreeRenderer(self.tokenizer, spec)
        if spec.set_attention:
            self.head.add_set_attention()

    def features(self, batch: Sequence[Rendered]) -> Tensor:
        pack, _ = lay_out(segments_of(batch))
        attention = ATTENTION[self.device.type]
        if attention is FlexTreeAttention:
            pack = pack.padded(bucket(len(pack.tokens_T)), 0, len(pack.reads_R))
        pack = pack.to(self.device)
        tree = attention(pack)
        states = self.backbone(
            input_ids=pack.tokens_T[None], position_ids=pack.positions_T[None], use_cache=False, tree=tree
        ).last_hidden_state[0]
        return states[pack.reads_R]

    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        return {segment.key: len(segment.reads) for segment in segments_of(batch) if segment.reads}

    def logits_from(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        return self.head(features, index_reads(questions_of(batch), segments_of(batch)))

    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        return reference_logits(self, questions_of(batch))

    def full_weights(self) -> dict[str, Tensor]:
        decoder: nn.Module = self.backbone.get_base_model() if self.adapter() else self.backbone
        weights: dict[str, Tensor] = {
            f"model.{name.replace('.base_layer', '')}": parameter
            for name, parameter in decoder.named_parameters()
            if "lora_" not in name
        }
        if not any(parameter is self.head.vocabulary.weight for parameter in weights.values()):
            weights[_OUTPUT_EMBEDDINGS] = self.head.vocabulary.weight
        return weights

    def save_config(self, folder: Path) -> None:
        config = copy.deepcopy(self.backbone.config)
        config.tie_word_embeddings = _OUTPUT_EMBEDDINGS not in self.full_weights()
        config.save_pretrained(folder)
