"""Inference: rendered requests in, logits out, computing only what the prefix cache lacks."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor

from branchwise.model.batching import fill_packs
from branchwise.model.cache import PrefixCache
from branchwise.model.device import best_device
from branchwise.model.forest import PIECE_TOKENS, Forest, Segment
from branchwise.model.fused import FusedBackbone
from branchwise.model.head import index_reads
from branchwise.model.network import DecisionModel
from branchwise.model.pack import lay_out
from branchwise.model.render import Rendered
from branchwise.model.runners import BucketedRunner, Runner, Slots
from branchwise.model.spec import DEFAULT_ENGINE, EngineSettings

DEFAULT_CACHE_MB = {"cpu": 1024, "cuda": 4096}
RUNNERS: dict[str, type[Runner]] = {"cpu": Runner, "cuda": BucketedRunner}
# Requests are merged this many packs at a time: enough to fill passes, few enough to bound the readout.
PACKS_A_FOREST = 4


class Engine:
    """Consumes `model`, whose adapter is merged and whose layers are rebuilt. For one thread at a time."""

    def __init__(self, model: DecisionModel, settings: EngineSettings = DEFAULT_ENGINE) -> None:
        device, stock = best_device(), model.backbone
        self.renderer = model.renderer
        self.tokens_computed = 0
        self._pack_tokens = settings.pack_tokens
        self._path_tokens = model.spec.limits.path_tokens
        merged = stock.merge_and_unload() if isinstance(stock, PeftModel) else stock
        backbone = FusedBackbone(merged, self._path_tokens, device)
        self._head = model.head.to(device)
        cache_mb = DEFAULT_CACHE_MB[device.type] if settings.cache_mb is None else settings.cache_mb
        working_tokens = self._path_tokens + max(self._pack_tokens, PIECE_TOKENS)
        self.cache = PrefixCache(
            backbone.key_value_shape, backbone.dtype, device, int(cache_mb * 2**20), working_tokens
        )
        self._runner = RUNNERS[device.type](backbone, self.cache)

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compiles the common shapes now, so that no request waits for it."""
        self._runner.warm_up(self._pack_tokens)

    @torch.inference_mode()
    def logits(self, requests: Sequence[Rendered]) -> list[list[Tensor]]:
        """For each request, each question's raw logits."""
        results = []
        for group in fill_packs(
            requests, lambda request: request, PACKS_A_FOREST * self._pack_tokens, self.cache
        ):
            segments = Forest(path for request in group for path in request.paths).depth_first()
            try:
                states = self._read(segments)
            finally:
                self.cache.trim()
            questions = [question for request in group for question in request.questions]
            stacked = torch.cat([states[segment.key] for segment in segments if segment.reads])
            rows = iter(self._head(stacked, index_reads(questions, segments)).cpu())
            results += [[next(rows)[: q.num_outcomes] for q in request.questions] for request in group]
        return results

    def _read(self, segments: Sequence[Segment]) -> dict[bytes, Tensor]:
        """Walks the forest, and runs a pass whenever the budget is full.

        In depth-first order, all that later passes need of earlier ones is the next segment's ancestors.
        So a request of any size runs in the memory of one path and one pack.
        """
        states: dict[bytes, Tensor] = {}
        pending: list[Segment] = []
        new_tokens = hit_tokens = 0
        for segment in segments:
            is_full = new_tokens + len(segment.tokens) > self._pack_tokens or hit_tokens > self._path_tokens
            if pending and is_full:
                needed = {ancestor.key for ancestor in segment.lineage()}
                states |= self._pass(pending, needed)
                self.cache.trim(needed)
                pending, new_tokens, hit_tokens = [], 0, 0
            if segment.key in self.cache:
                states[segment.key] = self.cache.use(segment).states
                hit_tokens += len(segment.tokens)
            else:
                pending.append(segment)
                new_tokens += len(segment.tokens)
        return states | self._pass(pending, set()) if pending else states

    def _pass(self, segments: Sequence[Segment], needed: set[bytes]) -> dict[bytes, Tensor]:
        pack, past = lay_out(segments)
        starts = accumulate((len(segment.tokens) for segment in segments), initial=0)
        kept = {
            segment: np.arange(start, start + len(segment.tokens))
            for segment, start in zip(segments, starts, strict=False)
            if segment.key in needed or (segment.reusable and self.cache.budget_bytes)
        }
        kept_rows = _joined(kept.values())
        past_slots = _joined(self.cache.use(segment).slots for segment in past)
        read = self._runner(
            pack, Slots(past_slots, kept_rows, _joined([self.cache.next_slots(len(kept_rows))]))
        )

        parts = read.split([len(segment.reads) for segment in segments])
        states = {segment.key: part for segment, part in zip(segments, parts, strict=True)}
        self.cache.add(list(kept), [states[segment.key] for segment in kept])
        self.tokens_computed += len(pack.tokens_T)
        return states


def _joined(indices: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, dtype=np.int64), *indices]))
