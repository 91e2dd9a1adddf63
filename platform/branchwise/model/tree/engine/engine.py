"""Inference: rendered requests in, logits out, computing only what the prefix cache lacks."""

import uuid
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from operator import call

import numpy as np
import torch
from torch import Tensor

from branchwise.model.engine import BetweenPasses, Engine, Passes
from branchwise.model.lanes import size_pass
from branchwise.model.network import Network
from branchwise.model.rendering import Rendered, fill_packs
from branchwise.model.scores import Scores
from branchwise.model.spec import DEFAULT_ENGINE, EngineSettings
from branchwise.model.tree.chunks import ChunkPlan
from branchwise.model.tree.engine.backbone import Reach
from branchwise.model.tree.engine.cache import PrefixCache
from branchwise.model.tree.engine.products import Adapter
from branchwise.model.tree.engine.runners import Slots
from branchwise.model.tree.engine.shared import SharedBackbone, merged_backbone
from branchwise.model.tree.engine.snapshots import SnapshotPlan
from branchwise.model.tree.forest import PIECE_TOKENS, Segment
from branchwise.model.tree.head import CausalHead
from branchwise.model.tree.pack import lay_out
from branchwise.model.tree.render import list_questions, list_segments

# Requests are merged this many packs at a time: enough to fill passes, few enough to bound the readout.
PACKS_A_FOREST = 4


class TreeEngine(Engine):
    """The token tree's engine, for one thread at a time. It consumes `model`, whose layers are rebuilt.

    Given `shared`, which must be of the same backbone, it keeps only the adapter and the head.
    """

    min_pass_tokens = PIECE_TOKENS
    cache: PrefixCache

    def __init__(
        self,
        model: Network,
        settings: EngineSettings = DEFAULT_ENGINE,
        shared: SharedBackbone | None = None,
    ) -> None:
        assert isinstance(model.head, CausalHead)
        self.renderer = model.renderer
        if shared:
            self.renderer = type(model.renderer)(model.tokenizer, model.spec, owner=uuid.uuid4().bytes)
        self.adapter = Adapter(model.backbone, model.head.embed)
        self.shared = shared or SharedBackbone(model, self.adapter, settings)
        self.cache = self.shared.cache
        self.compute = model.compute
        self._pack_tokens = size_pass(self.compute, settings.pack_tokens)
        self._path_tokens = model.spec.limits.path_tokens
        model.head.vocabulary = self.shared.vocabulary
        self._head = model.head.to(self.shared.device)

    def warm_up(self, between_passes: BetweenPasses = call) -> None:
        """Compiles every kernel and captures the common shapes now, so that no request waits for either.

        Only what it hands to `between_passes` touches the cache, one short pass at a time.
        """
        with torch.inference_mode():
            self.shared.compile(self.adapter)
        runner = between_passes(self.shared.runner, self.adapter)
        for blank in runner.common_shapes(self._pack_tokens):
            between_passes(torch.inference_mode()(runner), *blank, Reach(self._head.probes.taps))

    def _group(self, requests: Sequence[Rendered]) -> Iterable[Sequence[Rendered]]:
        return fill_packs(requests, lambda request: request, PACKS_A_FOREST * self._pack_tokens, self.cache)

    @torch.inference_mode()
    def passes(self, requests: Sequence[Rendered], pack_tokens: int | None = None) -> Passes:
        """Yields None after each pass but the last, and then the scores.

        In depth-first order, all that later passes need of earlier ones is the next segment's ancestors.
        So a request of any size runs in the memory of one path and one pack. While it is paused, the
        engines that share the cache may answer requests whose new tokens fit in a pack.
        """
        segments = list_segments(requests)
        is_between_passes = bool(self.cache.held)
        plan = SnapshotPlan(segments, self.cache) if self.shared.conv_width else None
        states: dict[bytes, Tensor] = {}
        pending: list[Segment] = []
        new_tokens = 0
        hit_tokens = 0
        try:
            for segment in segments:
                is_full = new_tokens + len(segment.tokens) > (pack_tokens or self._pack_tokens)
                if pending and (is_full or hit_tokens > self._path_tokens) and not is_between_passes:
                    needed = {ancestor.key for ancestor in segment.lineage()}
                    states |= self._pass(pending, needed, plan)
                    self.cache.held = needed | plan.hits if plan else needed
                    self.cache.trim()
                    pending = []
                    new_tokens = 0
                    hit_tokens = 0
                    yield None
                if segment.key in (plan.hits if plan else self.cache):
                    states[segment.key] = self.cache.use(segment).states
                    hit_tokens += len(segment.tokens)
                    self.tokens_reused += len(segment.tokens)
                else:
                    pending.append(segment)
                    new_tokens += len(segment.tokens)
            if pending:
                states |= self._pass(pending, set(), plan)
        finally:
            if not is_between_passes:
                self.cache.held = set()
            self.cache.trim()
        stacked = torch.cat([states[segment.key] for segment in segments if segment.reads])
        padded = self._head.read(stacked, list_questions(requests), segments).cpu().numpy()
        counts = [request.outcome_counts for request in requests]
        yield Scores(padded[np.arange(padded.shape[1]) < np.concatenate(counts)[:, None]], counts)

    @property
    def num_graphs(self) -> int:
        return len(self.shared.runner(self.adapter).graphs)

    def clear_cache(self) -> None:
        self.cache.clear()

    def release(self) -> None:
        self.shared.forget(self.adapter)

    def should_own_backbone(self, engines: Sequence[Engine]) -> bool:
        adapters = [engine.adapter for engine in engines if isinstance(engine, TreeEngine)]
        return self.shared.merges and self.shared.merged not in adapters

    def own_backbone(self, network: Network, between_passes: BetweenPasses = call) -> None:
        self.shared.merge(self.adapter, merged_backbone(network), between_passes)
        self.warm_up(between_passes)

    def _pass(
        self, segments: Sequence[Segment], needed: set[bytes], plan: SnapshotPlan | None
    ) -> dict[bytes, Tensor]:
        """Trees that stop at different layers go apart: a shallow one has no keys for the later layers."""
        states: dict[bytes, Tensor] = {}
        for layers, alike in groupby(segments, lambda segment: segment.layers):
            states |= self._compute(list(alike), needed, plan, Reach(self._head.probes.taps, layers))
        return states

    def _compute(
        self, segments: Sequence[Segment], needed: set[bytes], plan: SnapshotPlan | None, reach: Reach
    ) -> dict[bytes, Tensor]:
        wanted = plan.wanted(segments) if plan else {}  # first, since it may evict
        pack, past = lay_out(segments)
        starts = accumulate((len(segment.tokens) for segment in segments), initial=0)
        kept = {
            segment: np.arange(start, start + len(segment.tokens))
            for segment, start in zip(segments, starts, strict=False)
            if segment.key in needed or (segment.reusable and self.cache.budget_bytes)
            if segment.key not in self.cache  # a hybrid may compute a segment again, for its snapshot
        }
        kept_rows = _joined(kept.values())
        past_slots = _joined(self.cache.use(segment).slots for segment in past)
        runner = self.shared.runner(self.adapter)
        setup_before = runner.graphs.setup_seconds
        kept_slots = _joined([self.cache.next_slots(len(kept_rows))])
        chunks = (
            ChunkPlan(segments, self.shared.conv_width, self._past_snapshots(segments), wanted)
            if plan
            else None
        )
        read = runner(pack, Slots(past_slots, kept_rows, kept_slots), chunks, reach)
        self.setup_seconds += runner.graphs.setup_seconds - setup_before

        parts = read.split([len(segment.reads) for segment in segments])
        states = {segment.key: part for segment, part in zip(segments, parts, strict=True)}
        self.cache.add(list(kept), [states[segment.key] for segment in kept])
        self.cache.add_snapshots(wanted)
        self.tokens_computed += len(pack.tokens_T)
        return states

    def _past_snapshots(self, segments: Sequence[Segment]) -> dict[bytes, int]:
        here = {segment.key for segment in segments}
        past = {}
        for parent in (segment.parent for segment in segments):
            if parent and parent.key not in here:
                snapshot = self.cache.use(parent).snapshot
                assert snapshot is not None, "a segment with no snapshot is computed again"
                past[parent.key] = snapshot
        return past


def _joined(indices: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([np.empty(0, dtype=np.int64), *indices]))
