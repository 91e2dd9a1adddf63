"""Inference: rendered requests in, logits out."""

from collections.abc import Sequence

import torch
from peft import PeftModel
from torch import Tensor

from branchwise.model.batching import fill_packs
from branchwise.model.network import DecisionModel
from branchwise.model.render import Rendered
from branchwise.model.spec import DEFAULT_PACK_TOKENS


class Engine:
    """Takes over `model`: its adapter is merged into the backbone."""

    def __init__(self, model: DecisionModel, pack_tokens: int = DEFAULT_PACK_TOKENS) -> None:
        if isinstance(model.backbone, PeftModel):
            model.backbone = model.backbone.merge_and_unload()
        self.renderer = model.renderer
        self.pack_tokens = pack_tokens
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.inference_mode()
    def logits(self, requests: Sequence[Rendered]) -> list[list[Tensor]]:
        """For each request, each question's raw logits."""
        results = []
        for pack in fill_packs(requests, lambda request: request, self.pack_tokens):
            rows = iter(self._model([question for request in pack for question in request.questions]).cpu())
            results += [
                [next(rows)[: question.num_outcomes] for question in request.questions] for request in pack
            ]
        return results
