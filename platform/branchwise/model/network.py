"""The trainable model: a stock backbone under tree attention, optional LoRA, and the head. No LM head."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from branchwise.model.attention import TreeAttention
from branchwise.model.backbone import load_causal_lm
from branchwise.model.blocked import BlockedTreeAttention
from branchwise.model.flex import FlexTreeAttention, bucket
from branchwise.model.forest import Forest, Segment
from branchwise.model.head import Head, index_reads
from branchwise.model.pack import lay_out
from branchwise.model.render import RenderedQuestion, Renderer
from branchwise.model.spec import Backbone, ModelSpec
from branchwise.model.tokens import TextEncoder

LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION: dict[str, type[TreeAttention]] = {"cpu": BlockedTreeAttention, "cuda": FlexTreeAttention}


class DecisionModel(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        encoder: TextEncoder,
        dtype: torch.dtype = torch.float32,
        tuned: Backbone | None = None,
    ) -> None:
        """`tuned` holds weights that replace the backbone's own."""
        super().__init__()
        self.spec = spec
        self.encoder = encoder
        self.renderer = Renderer(encoder, spec)
        with torch.random.fork_rng([]):  # how it was loaded must not change the new weights that follow
            causal_lm = load_causal_lm(tuned or spec.backbone, dtype)
        self.backbone: Any = causal_lm.get_decoder().requires_grad_(False)
        self.head = Head(causal_lm.get_output_embeddings(), encoder)
        if spec.set_attention:
            self.head.add_set_attention()
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.head.yes_no_tokens.device

    def use_spec(self, spec: ModelSpec) -> None:
        """For the same weights, with other limits, order of options or known questions."""
        self.spec = spec
        self.renderer = Renderer(self.encoder, spec)

    def add_lora(self, rank: int, alpha: float) -> None:
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=LORA_TARGETS)
        self.backbone = get_peft_model(self.backbone, config)

    def recompute_activations(self) -> None:
        """Gradient checkpointing, layer by layer. transformers renamed its switch."""
        new_name = getattr(self.backbone, "activation_checkpointing_enable", None)
        (new_name or self.backbone.gradient_checkpointing_enable)({"use_reentrant": False})

    def adapter(self) -> list[nn.Parameter]:
        return [parameter for name, parameter in self.backbone.named_parameters() if "lora_" in name]

    def read(self, segments: Sequence[Segment]) -> Tensor:
        """The final states at the read positions of a forest, given depth first."""
        pack, _ = lay_out(segments)
        attention = ATTENTION[self.device.type]
        if attention is FlexTreeAttention:
            pack = pack.padded(bucket(len(pack.tokens_T)), 0, len(pack.reads_R))
        pack = pack.to(self.device)
        tree = attention(pack)
        states = self.backbone(
            input_ids=pack.tokens_T[None], position_ids=pack.positions_T[None], use_cache=False, tree=tree
        ).last_hidden_state[0]
        return states[pack.reads_R]

    def forward(self, questions: Sequence[RenderedQuestion]) -> Tensor:
        """All questions' logits from one pass over their merged paths."""
        segments = Forest(path for question in questions for path in question.paths).depth_first()
        return self.head(self.read(segments), index_reads(questions, segments))
