"""Trying a run's phases on a stand-in: two narrow random layers with the backbone's own attention heads.

A GPU's kernels depend on the heads and the precision, so one that fails later would fail here.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from branchwise.errors import BranchwiseError, first_line
from branchwise.evaluation.checks import engine_for_checks, run_checks
from branchwise.evaluation.mechanism import request_of
from branchwise.model.device import best_device, dtype_for
from branchwise.model.engine import Engine
from branchwise.model.network import DecisionModel
from branchwise.model.spec import Backbone, EngineSettings, ModelSpec
from branchwise.model.tokens import TextEncoder
from branchwise_pipelines.train.memory import head_width

_REQUEST = request_of("Red.", {"q": {"type": "choice", "criteria": {"red": None, "blue": None}}})


@dataclass(frozen=True)
class StandIn:
    spec: ModelSpec
    encoder: TextEncoder
    head_width: int

    def learn(self, dtype: torch.dtype) -> None:
        with self._trying("Training", dtype):
            model = DecisionModel(self.spec, self.encoder, dtype).to(best_device())
            model.backbone.requires_grad_(True)
            model(model.renderer.render(_REQUEST).questions).sum().backward()
            if not all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None):
                raise ValueError("a gradient is not finite.")

    def answer(self) -> None:
        with self._trying("Answering", dtype := dtype_for("auto")):
            engine = Engine(DecisionModel(self.spec, self.encoder, dtype), EngineSettings(cache_mb=1))
            for _ in ("cold", "cached", "captured"):
                engine.logits([engine.renderer.render(_REQUEST)])

    def check(self) -> None:
        with self._trying("The checks", torch.float32):
            checks = run_checks(engine_for_checks(DecisionModel(self.spec, self.encoder), []))
            if not (checks["isolation"]["passed"] and checks["packed"]["passed"]):
                raise ValueError("questions in one pass change each other's answers.")

    @contextmanager
    def _trying(self, phase: str, dtype: torch.dtype) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = first_line(error)
            precision = "fp32" if dtype == torch.float32 else "bf16"
            raise BranchwiseError(
                f"{phase} would fail here, in {precision} with heads of {self.head_width}: {reason}"
            ) from error


@contextmanager
def stand_in(config: Any, spec: ModelSpec, encoder: TextEncoder) -> Iterator[StandIn]:
    width = 2 * config.num_attention_heads
    small = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2}
    small |= {"head_dim": head_width(config), "tie_word_embeddings": True}
    if kinds := getattr(config, "layer_types", None):
        small["layer_types"] = [min(kinds), max(kinds)]
    with TemporaryDirectory() as folder, torch.random.fork_rng([]):
        # Not `save_pretrained`, which writes on the first of a run's workers only.
        model = AutoModelForCausalLM.from_config(config.from_dict(config.to_dict() | small))
        model.config.to_json_file(Path(folder, CONFIG_NAME))
        save_file(model.model.state_dict(prefix="model."), Path(folder, SAFE_WEIGHTS_NAME))
        backbone = Backbone(name=folder)
        yield StandIn(spec.model_copy(update={"backbone": backbone}), encoder, head_width(config))
    gc.collect()
    torch.cuda.empty_cache()
