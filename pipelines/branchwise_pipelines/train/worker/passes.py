"""Forward passes on the workers, which must all make the same calls in the same order."""

import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from branchwise.model.network import Network
from branchwise_pipelines.train.data.batches import Example, count_tokens, list_rendered
from branchwise_pipelines.train.data.packing import ExamplePack, pack_rounds, packs_of_rank
from branchwise_pipelines.train.memory import HEAD_STATE_BYTES
from branchwise_pipelines.train.ranks import from_every_worker, merge_from_workers, rank, world_size

PackOutput = tuple[ExamplePack, Tensor, bool]
"""A pack, a row for each of its questions, and whether it counts or is filler."""


class Passes:
    """Runs examples through the whole model, divided among the workers."""

    def __init__(self, engine: Any, model: Network, pack_tokens: int) -> None:
        self.engine = engine
        self._model = model
        self._pack_tokens = pack_tokens
        self.start_step()

    def start_step(self) -> None:
        self._started = time.perf_counter()
        self._tokens = 0

    def measure_speed(self) -> dict[str, float]:
        """Returns the step's time, and the tokens that the backbone computed in it on all workers."""
        tokens, seconds = self._tokens, time.perf_counter() - self._started
        return {"tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}

    def each_pack(self, examples: Sequence[Example]) -> Iterator[PackOutput]:
        """Yields this worker's packs with their logits."""
        return self._apply(self._model, examples)

    def logits(self, examples: Sequence[Example]) -> list[Tensor]:
        """Returns each example's (questions, outcomes) logits, on every worker and with no gradient."""
        with self.evaluating():
            parts = self._gather(examples, self.each_pack(examples))
        widths = (max(example.rendered.outcome_counts) for example in examples)
        return [part[:, :width].clone() for part, width in zip(parts, widths, strict=True)]

    def compute_rows(self, function: Callable[..., Tensor], examples: Sequence[Example]) -> list[Tensor]:
        """Returns what a method of the model gives for each example's questions, on every worker."""
        with self.evaluating():
            return self._gather(examples, self._apply(function, examples))

    def _apply(self, function: Callable[..., Tensor], examples: Sequence[Example]) -> Iterator[PackOutput]:
        rounds = pack_rounds(examples, world_size(), self._pack_tokens) if examples else []
        self._tokens += sum(count_tokens(pack) for packs in rounds for pack in packs)
        for pack, counts in packs_of_rank(rounds, rank()):
            yield pack, self.engine(function, list_rendered(pack)), counts

    def _gather(self, examples: Sequence[Example], outputs: Iterator[PackOutput]) -> list[Tensor]:
        """Returns each example's rows of the outputs, whichever worker computed them."""
        positions = {id(example): index for index, example in enumerate(examples)}
        computed = [
            ([positions[id(example)] for example in pack], rows.cpu())
            for pack, rows, counts in outputs
            if counts
        ]
        gathered: dict[int, Tensor] = {}
        for indices, rows in chain.from_iterable(from_every_worker(computed)):
            sizes = [examples[index].num_rendered for index in indices]
            gathered.update(zip(indices, rows.split(sizes), strict=True))
        return [gathered[index] for index in range(len(examples))]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.engine.training
        self.engine.eval()
        with torch.no_grad():
            yield
        # ZeRO-3 has prefetched for a backward pass that will not come, and weights in flight cannot be saved.
        if self.engine.zero_optimization_partition_weights():
            self.engine.optimizer.empty_partition_cache()
        self.engine.train(was_training)


class HeadPasses(Passes):
    """Passes that train only the head. Features never change, so each worker keeps those it has room for."""

    def __init__(self, engine: Any, model: Network, pack_tokens: int) -> None:
        super().__init__(engine, model, pack_tokens)
        self._kept: dict[bytes, Tensor] = {}
        self._capacity = HEAD_STATE_BYTES

    def each_pack(self, examples: Sequence[Example]) -> Iterator[PackOutput]:
        if not examples:
            return
        model = self._model
        unknown = [
            example
            for example in examples
            if not model.feature_rows([example.rendered]).keys() <= self._kept.keys()
        ]
        known = ChainMap(self._compute_features(unknown), self._kept)
        size = world_size()
        shares = [list(examples[first::size]) for first in range(min(size, len(examples)))]
        for pack, counts in packs_of_rank([shares], rank()):
            batch = list_rendered(pack)
            features = torch.cat([known[key] for key in model.feature_rows(batch)])
            yield pack, self.engine(model.apply_head, features.to(self.engine.device), batch), counts

    def _compute_features(self, examples: Sequence[Example]) -> dict[bytes, Tensor]:
        """Returns the examples' features. The workers divide the examples, and then exchange the results."""
        if not examples:
            return {}
        computed: dict[bytes, Tensor] = {}
        with self.evaluating():
            for pack, features, _ in self._apply(self._model.features, examples):
                rows = self._model.feature_rows(list_rendered(pack))
                parts = features.cpu().split(list(rows.values()))
                computed |= {key: part.clone() for key, part in zip(rows, parts, strict=True)}
        fresh = merge_from_workers(computed)
        for key, part in fresh.items():
            if key not in self._kept and part.nbytes <= self._capacity:
                self._kept[key] = part
                self._capacity -= part.nbytes
        return fresh
