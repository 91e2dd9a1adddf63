"""Forward passes on the workers, which must all make the same calls in the same order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from branchwise.model.forest import Segment
from branchwise.model.head import index_reads
from branchwise.model.network import DecisionModel
from branchwise_pipelines.train.batches import Example, forest_of, questions_of
from branchwise_pipelines.train.dealing import Pack, deal, own_packs
from branchwise_pipelines.train.distributed import from_every_worker
from branchwise_pipelines.train.memory import HEAD_STATE_BYTES


class Passes:
    """Through the whole model."""

    def __init__(self, engine: Any, model: DecisionModel, pack_tokens: int) -> None:
        self._engine, self._model, self._pack_tokens = engine, model, pack_tokens
        self.tokens = 0
        """That the backbone has computed, on all workers."""

    def each_pack(self, examples: Sequence[Example]) -> Iterator[tuple[Pack, Tensor, bool]]:
        """This worker's packs with their logits, and whether each counts or is filler."""
        for pack, counts in self._deal(examples):
            yield pack, self._engine(self._model, questions_of(pack)), counts

    def logits(self, examples: Sequence[Example]) -> list[Tensor]:
        """Each example's (questions, outcomes) logits, on every worker and with no gradient."""
        own: dict[int, Tensor] = {}
        positions = {id(example): position for position, example in enumerate(examples)}
        with self._evaluating():
            for pack, logits, counts in self.each_pack(examples):
                parts = logits.cpu().split([len(example.rendered.questions) for example in pack])
                for example, part in zip(pack, parts, strict=True) if counts else ():
                    width = max(question.num_outcomes for question in example.rendered.questions)
                    own[positions[id(example)]] = part[:, :width].clone()
        found = {position: part for theirs in from_every_worker(own) for position, part in theirs.items()}
        return [found[position] for position in range(len(examples))]

    def _deal(self, examples: Sequence[Example]) -> Iterator[tuple[Pack, bool]]:
        rounds = deal(examples, dist.get_world_size(), self._pack_tokens) if examples else []
        self.tokens += sum(forest_of(pack).num_tokens for packs in rounds for pack in packs)
        return own_packs(rounds, dist.get_rank())

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self._engine.training
        self._engine.eval()
        with torch.no_grad():
            yield
        # ZeRO-3 has prefetched for a backward pass that will not come, and weights in flight cannot be saved.
        if self._engine.zero_optimization_partition_weights():
            self._engine.optimizer.empty_partition_cache()
        self._engine.train(was_training)


class HeadPasses(Passes):
    """Under a frozen backbone a path's states never change, so every worker keeps those it has room for."""

    def __init__(self, engine: Any, model: DecisionModel, pack_tokens: int) -> None:
        super().__init__(engine, model, pack_tokens)
        self._kept: dict[bytes, Tensor] = {}
        self._room = HEAD_STATE_BYTES

    def each_pack(self, examples: Sequence[Example]) -> Iterator[tuple[Pack, Tensor, bool]]:
        if not examples:
            return
        fresh = self._read([e for e in examples if any(s.key not in self._kept for s in _read_segments([e]))])
        size = dist.get_world_size()
        shares = [list(examples[rank::size]) for rank in range(min(size, len(examples)))]
        for pack, counts in own_packs([shares], dist.get_rank()):
            segments = _read_segments(pack)
            states = torch.cat([fresh[s.key] if s.key in fresh else self._kept[s.key] for s in segments])
            index = index_reads(questions_of(pack), segments)
            yield pack, self._engine(self._model.head, states.to(self._engine.device), index), counts

    def _read(self, examples: Sequence[Example]) -> dict[bytes, Tensor]:
        if not examples:
            return {}
        own: dict[bytes, Tensor] = {}
        with self._evaluating():
            for pack, _ in self._deal(examples):
                states = self._engine(self._model.read, forest_of(pack).depth_first()).cpu()
                segments = _read_segments(pack)
                parts = states.split([len(segment.reads) for segment in segments])
                own |= {segment.key: part.clone() for segment, part in zip(segments, parts, strict=True)}
        fresh = {key: states for theirs in from_every_worker(own) for key, states in theirs.items()}
        for key, states in fresh.items():
            if key not in self._kept and states.nbytes <= self._room:
                self._kept[key] = states
                self._room -= states.nbytes
        return fresh


def _read_segments(pack: Sequence[Example]) -> list[Segment]:
    return [segment for segment in forest_of(pack).depth_first() if segment.reads]
