"""The systems under test. Each turns requests into a job to time, and counts the work in that job."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import branchwise
from branchwise.artifacts import weights
from branchwise.artifacts.backbones import describe_backbone, load_network
from branchwise.formats.manifest import Manifest
from branchwise.model.compute import Compute
from branchwise.model.network import Network
from branchwise.model.tree.forest import Forest
from branchwise.model.tree.pack import lay_out
from workloads import Request

# One call per question on a long state would take a quarter of an hour, so a sample is timed and scaled.
STOCK_TOKENS_TIMED = 4500


@dataclass(frozen=True)
class Job:
    run: Callable[[], Any]
    positions: list[int]
    """Of every token that `run` computes. A token at position p attends to p + 1 keys."""
    scale: float = 1.0
    """The whole workload's size over that of the part which `run` does."""


def flops(config: Any, positions: Iterable[int]) -> float:
    """The projections, and attention over visible keys only."""
    queries, keys = (
        heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    a_token = 2 * config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return float(config.num_hidden_layers * sum(a_token + 4 * queries * (p + 1) for p in positions))


def write_checkpoint(backbone: str, folder: Path) -> Network:
    """Writes an untrained LoRA checkpoint. Menus of 20 or more options go first."""
    model = load_network(*describe_backbone(backbone, schema_first_from=20), Compute.for_inference())
    model.add_lora(rank=16, alpha=32)
    weights.save(model, Manifest(name="bench", spec=model.spec, weights="adapter"), [], folder)
    return model


class Branchwise:
    """A LoRA checkpoint behind `Decider`, with its defaults."""

    def __init__(self, backbone: str, scratch: Path) -> None:
        model = write_checkpoint(backbone, scratch)
        self.decider = branchwise.Decider.load(scratch)
        # Its own renderer, so that counting tokens does not warm the one being timed.
        self._renderer = model.renderer

    def segments(self, requests: list[Request]) -> list[Any]:
        rendered = [self._renderer.render(branchwise.Request.model_validate(request)) for request in requests]
        return Forest(path for request in rendered for path in request.paths).depth_first()

    def __call__(self, requests: list[Request]) -> Job:
        new = [
            segment for segment in self.segments(requests) if segment.key not in self.decider._engine.cache
        ]
        return Job(lambda: self.decider.decide_many(requests), lay_out(new)[0].positions_T.tolist())


class Stock:
    """Plain transformers with SDPA and no LM head."""

    def __init__(self, backbone: str) -> None:
        self.model = AutoModel.from_pretrained(backbone, dtype=Compute.for_inference().dtype).to(
            Compute.for_inference().device
        )
        self._tokenizer = AutoTokenizer.from_pretrained(backbone)

    @torch.inference_mode()
    def _forward(self, tokens: list[int]) -> Any:
        output = self.model(torch.tensor([tokens], device=self.model.device), use_cache=False)
        return output.last_hidden_state[0, -1].cpu()

    def per_question(self, requests: list[Request]) -> Job:
        prompts = [
            f"Text: {request['state']}\nQuestion: {question['instructions']}\n"
            f"Options: {', '.join(question.get('criteria', ['yes', 'no'])).replace('_', ' ')}\nAnswer:"
            for request in requests
            for question in request["questions"].values()
        ]
        lengths = [len(tokens) for tokens in self._tokenizer(prompts).input_ids]
        count = min(len(prompts), max(3, len(prompts) * STOCK_TOKENS_TIMED // sum(lengths)))
        return Job(
            lambda: [self._forward(self._tokenizer(prompt).input_ids) for prompt in prompts[:count]],
            [position for length in lengths[:count] for position in range(length)],
            sum(lengths) / sum(lengths[:count]),
        )

    def one_pass(self, tokens: list[int]) -> Job:
        return Job(lambda: self._forward(tokens), list(range(len(tokens))))


class Any2Jev:
    """Its packed mode, with the LoRA merged and the length limits raised."""

    def __init__(self, backbone: str) -> None:
        from unittest.mock import patch

        from any2jev.model import DecisionModel
        from transformers import PreTrainedTokenizerBase

        add = PreTrainedTokenizerBase.add_special_tokens

        def add_under_its_new_name(
            tokenizer: Any, tokens: Any, replace_additional_special_tokens: bool
        ) -> Any:
            return add(tokenizer, tokens, replace_extra_special_tokens=replace_additional_special_tokens)

        with patch.object(PreTrainedTokenizerBase, "add_special_tokens", add_under_its_new_name):
            self._model = DecisionModel.from_base(backbone, device="cpu", max_state=8192, max_branch=8192)
        self._model.backbone = self._model.backbone.merge_and_unload()
        self._model.eval()

    def _encode(self, requests: list[Request]) -> list[Any]:
        from any2jev.schema import SystemOneRequest, render, to_specs

        parsed = [SystemOneRequest.model_validate({"model": "bench", **request}) for request in requests]
        packs = [self._model.encode(render(request.state), to_specs(request, None)) for request in parsed]
        assert not any(pack.truncated for pack in packs)
        return packs

    def batched(self, requests: list[Request]) -> Job:
        positions = [position for pack in self._encode(requests) for position in pack.pos]
        return Job(lambda: self._model.probs(self._encode(requests)), positions)

    def singly(self, requests: list[Request]) -> Job:
        """Through `decide`, as its own server answers."""
        wire = [{"model": "bench", **request} for request in requests]
        return Job(
            lambda: [self._model.decide(request) for request in wire], self.batched(requests).positions
        )
