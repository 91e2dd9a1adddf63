"""Forward passes on the workers, which must all make the same calls in the same order."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from branchwise.model.network import Network
from branchwise_pipelines.train.data.batches import Example, rendered_of, tokens_of
from branchwise_pipelines.train.data.packing import ExamplePack, pack_rounds, packs_of_rank
from branchwise_pipelines.train.memory import HEAD_STATE_BYTES
from branchwise_pipelines.train.process_group import from_every_worker


class Passes:
    """Runs examples through the whole model, divided among the workers."""

    def __init__(self, engine: Any, model: Network, pack_tokens: int) -> None:
        self._engine = engine
        self._model = model
        self._pack_tokens = pack_tokens
        self.tokens = 0
        """How many tokens the backbone has computed, on all workers."""

    def each_pack(self, examples: Sequence[Example]) -> Iterator[tuple[ExamplePack, Tensor, bool]]:
        """Yields this worker's packs with their logits, and whether each counts or is filler."""
        for pack, counts in self._packs_here(examples):
            yield pack, self._engine(self._model, rendered_of(pack)), counts

    def logits(self, examples: Sequence[Example]) -> list[Tensor]:
        """Returns each example's (questions, outcomes) logits, on every worker and with no gradient."""
        computed: dict[int, Tensor] = {}
        positions = {id(example): position for position, example in enumerate(examples)}
        with self.evaluating():
            for pack, logits, counts in self.each_pack(examples):
                if not counts:
                    continue
                parts = logits.cpu().split([example.num_rendered for example in pack])
                for example, part in zip(pack, parts, strict=True):
                    width = max(example.rendered.outcome_counts)
                    computed[positions[id(example)]] = part[:, :width].clone()
        gathered = {
            position: part for share in from_every_worker(computed) for position, part in share.items()
        }
        return [gathered[position] for position in range(len(examples))]

    def rows_of(self, function: Callable[..., Tensor], examples: Sequence[Example]) -> list[Tensor]:
        """Returns what a method of the model gives for each example's questions, on every worker."""
        positions = {id(example): position for position, example in enumerate(examples)}
        computed = []
        with self.evaluating():
            for pack, counts in self._packs_here(examples):
                rows = self._engine(function, rendered_of(pack)).cpu()
                if counts:
                    computed.append(([positions[id(example)] for example in pack], rows))
        gathered: dict[int, Tensor] = {}
        for places, rows in chain.from_iterable(from_every_worker(computed)):
            gathered.update(
                zip(places, rows.split([examples[place].num_rendered for place in places]), strict=True)
            )
        return [gathered[position] for position in range(len(examples))]

    def _packs_here(self, examples: Sequence[Example]) -> Iterator[tuple[ExamplePack, bool]]:
        rounds = pack_rounds(examples, dist.get_world_size(), self._pack_tokens) if examples else []
        self.tokens += sum(tokens_of(pack) for packs in rounds for pack in packs)
        return packs_of_rank(rounds, dist.get_rank())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self._engine.training
        self._engine.eval()
        with torch.no_grad():
            yield
        # ZeRO-3 has prefetched for a backward pass that will not come, and weights in flight cannot be saved.
        if self._engine.zero_optimization_partition_weights():
            self._engine.optimizer.empty_partition_cache()
        self._engine.train(was_training)


class HeadPasses(Passes):
    """Passes that train only the head. Features never change, so each worker keeps those it has room for."""

    def __init__(self, engine: Any, model: Network, pack_tokens: int) -> None:
        super().__init__(engine, model, pack_tokens)
        self._kept: dict[bytes, Tensor] = {}
        self._room = HEAD_STATE_BYTES

    def each_pack(self, examples: Sequence[Example]) -> Iterator[tuple[ExamplePack, Tensor, bool]]:
        if not examples:
            return
        model = self._model
        unknown = [
            example
            for example in examples
            if not model.feature_rows([example.rendered]).keys() <= self._kept.keys()
        ]
        known = ChainMap(self._compute_features(unknown), self._kept)
        size = dist.get_world_size()
        shares = [list(examples[rank::size]) for rank in range(min(size, len(examples)))]
        for pack, counts in packs_of_rank([shares], dist.get_rank()):
            batch = rendered_of(pack)
            features = torch.cat([known[key] for key in model.feature_rows(batch)])
            yield pack, self._engine(model.logits_from, features.to(self._engine.device), batch), counts

    def _compute_features(self, examples: Sequence[Example]) -> dict[bytes, Tensor]:
        """Returns the examples' features. The workers divide the examples, and then exchange the results."""
        if not examples:
            return {}
        computed: dict[bytes, Tensor] = {}
        with self.evaluating():
            for pack, _ in self._packs_here(examples):
                batch = rendered_of(pack)
                rows = self._model.feature_rows(batch)
                parts = self._engine(self._model.features, batch).cpu().split(list(rows.values()))
                computed |= {key: part.clone() for key, part in zip(rows, parts, strict=True)}
        fresh = {key: part for share in from_every_worker(computed) for key, part in share.items()}
        for key, part in fresh.items():
            if key not in self._kept and part.nbytes <= self._room:
                self._kept[key] = part
                self._room -= part.nbytes
        return fresh
