"""What the engines of all layouts share: fused layers, a cache of results, and passes within a budget."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import call
from typing import TypeVar

import torch
from torch import Tensor

from branchwise.contract.requests import Request
from branchwise.model import graphs
from branchwise.model.encoder.attention import MAX_DENSE_TOKENS, MIN_DENSE_TOKENS
from branchwise.model.encoder.network import EncoderNetwork
from branchwise.model.engine import BetweenPasses, Engine
from branchwise.model.lanes import choose_lanes, lend_cores_to_lanes, size_pass
from branchwise.model.rendering import Rendered, fill_packs
from branchwise.model.scores import Scores
from branchwise.model.spec import ENCODER_CACHE_MB, EngineSettings

# Requests are merged this many packs at a time, so that a pack holds sequences of like length.
PACKS_AT_A_TIME = 8
# A GPU computes a single pack in less time than Python takes to launch its kernels.
GPU_PACKS_A_PASS = 8
# What Python and torch hold for an entry, beside its numbers.
_ENTRY_BYTES = 700
_WARM_UP = {"state": "Ready.", "questions": {"q": {"type": "choice", "criteria": {"a": None, "b": None}}}}

Item = TypeVar("Item")


class ResultCache:
    """Small tensors by key. Those unused for longest go first."""

    def __init__(self, budget_bytes: float) -> None:
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()
        self._budget_bytes = budget_bytes
        self.held_bytes = 0

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def get(self, key: bytes) -> Tensor | None:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
        return entry

    def add(self, key: bytes, entry: Tensor) -> None:
        if key in self._entries or not self._budget_bytes:
            return
        self._entries[key] = entry.clone()  # a view would keep its whole pass alive
        self.held_bytes += entry.nbytes + _ENTRY_BYTES
        while self.held_bytes > self._budget_bytes:
            _, oldest = self._entries.popitem(last=False)
            self.held_bytes -= oldest.nbytes + _ENTRY_BYTES

    def clear(self) -> None:
        self._entries.clear()
        self.held_bytes = 0


class EncoderEngine(Engine):
    """An encoder's engine, for one thread at a time. It consumes `model`, whose layers are rebuilt.

    Encoders are small, so versions share no backbone.
    """

    min_pass_tokens = 256
    cache: ResultCache

    def __init__(self, model: EncoderNetwork, settings: EngineSettings) -> None:
        self.renderer = model.renderer
        self.compute = model.compute
        cache_mb = ENCODER_CACHE_MB if settings.cache_mb is None else settings.cache_mb
        self.cache = ResultCache(cache_mb * 2**20)
        num_packs = GPU_PACKS_A_PASS if self.compute.is_gpu else 1
        self._pack_tokens = num_packs * size_pass(self.compute, settings.pack_tokens)
        model.freeze()
        self._stack = model.stack()

    def logits(self, requests: Sequence[Rendered]) -> Scores:
        if not self.compute.is_int8:
            return super().logits(requests)
        # Lanes wait for each other after every pass. Here a longer one delays no caller, so it is faster.
        with lend_cores_to_lanes():
            return self._run_passes(requests, PACKS_AT_A_TIME * self._pack_tokens)

    def _group(self, requests: Sequence[Rendered]) -> Iterable[Sequence[Rendered]]:
        return fill_packs(requests, lambda request: request, PACKS_AT_A_TIME * self._pack_tokens, self.cache)

    def _cached(self, parts: Mapping[bytes, int]) -> dict[bytes, Tensor]:
        """Returns what the cache has of those parts. The caller holds them, as a pause may evict them."""
        known = {}
        for key, tokens in parts.items():
            entry = self.cache.get(key)
            if entry is not None:
                known[key] = entry
                self.tokens_reused += tokens
        return known

    def _split_passes(self, lengths: Sequence[int], pack_tokens: int | None) -> Iterator[tuple[int, int]]:
        """Yields where each pass starts and ends among sequences of those lengths. A long one goes alone."""
        start = 0
        tokens = 0
        for index, length in enumerate(lengths):
            if tokens and tokens + length > (pack_tokens or self._pack_tokens):
                yield start, index
                start = index
                tokens = 0
            tokens += length
        if lengths:
            yield start, len(lengths)

    def _in_lanes(
        self, work: Callable[[Sequence[Item]], Tensor], items: Sequence[Item], lengths: Sequence[int]
    ) -> Tensor:
        """Runs one pass as several, each over a run of its sequences, and side by side if there are lanes."""
        total = sum(lengths)
        self.tokens_computed += total
        lanes = choose_lanes(self.compute, total)
        # No lane can share a long sequence. torch's threads can, but int8's kernels have none.
        is_uneven = max(lengths) * lanes.count > total and not self.compute.is_int8
        shares = lanes.shares(total)
        if len(shares) == 1 or len(items) == 1 or is_uneven:
            return work(items)
        middles = [end - length / 2 for end, length in zip(accumulate(lengths), lengths, strict=True)]
        bounds = sorted({0, *(bisect_left(middles, rows.stop) for rows in shares)})
        runs = [items[start:end] for start, end in pairwise(bounds)]
        return torch.cat(lanes.run(lanes.map, work, runs[::-1])[::-1])

    def warm_up(self, between_passes: BetweenPasses = call) -> None:
        between_passes(self.logits, [self.renderer.render(Request.model_validate(_WARM_UP))])
        largest = min(self._pack_tokens, MAX_DENSE_TOKENS) if self._stack.captured is not None else 0
        for doublings in range((largest // MIN_DENSE_TOKENS).bit_length()):
            for length in range(1, 1 + graphs.RUNS_TO_CAPTURE):
                count = (MIN_DENSE_TOKENS << doublings) // (4 * length)
                sequences = [tuple(range(5 + n % 8, 5 + n % 8 + 4 * length)) for n in range(count)]
                between_passes(
                    torch.inference_mode()(self._stack), self._stack.pack(sequences, self.compute.device)
                )

    @property
    def num_graphs(self) -> int:
        return len(self._stack.captured or ())

    def clear_cache(self) -> None:
        self.cache.clear()
