"""What a model means: one stock causal pass per path. Every faster route is tested against this."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from branchwise.model.network import Network
from branchwise.model.tree.attention import TREE_ATTENTION
from branchwise.model.tree.forest import Segment
from branchwise.model.tree.render import RenderedQuestion


def flatten(path: Segment) -> tuple[list[int], list[int]]:
    """Returns a path's tokens and its read positions."""
    segments = list(path.lineage())[::-1]
    tokens = [token for segment in segments for token in segment.tokens]
    return tokens, [segment.depth + read for segment in segments for read in segment.reads]


def reference_logits(model: Network, questions: Sequence[RenderedQuestion]) -> list[Tensor]:
    """Returns each question's logits, sharing nothing between paths."""
    model.backbone.set_attn_implementation("sdpa")
    try:
        return [_question_logits(model, question) for question in questions]
    finally:
        model.backbone.set_attn_implementation(TREE_ATTENTION)


def _question_logits(model: Any, question: RenderedQuestion) -> Tensor:
    states = []
    segments = []
    for path in question.paths:
        tokens, reads = flatten(path)
        embedded = model.head.embed(
            model.backbone.embed_tokens, torch.tensor(tokens, device=model.backbone.device)
        )
        states.append(model.run_backbone(embedded, reads, model.head.probes.taps))
        segments += list(path.lineage())[::-1]
    return model.head.read(torch.cat(states), [question], segments)[0]
