"""Inference in the `joint` and `pair` layouts. Each sequence reads the state anew, so it costs that too."""

from collections.abc import Sequence
from functools import partial

import torch

from branchwise.model.encoder.engine import EncoderEngine
from branchwise.model.encoder.network import SequenceNetwork, join_logits, split_logits
from branchwise.model.encoder.sequences import distinct_by_length
from branchwise.model.engine import Passes
from branchwise.model.rendering import Rendered
from branchwise.model.scores import Scores
from branchwise.model.spec import EngineSettings


class SequenceEngine(EncoderEngine):
    """It caches logits, which serves the same question about the same state."""

    def __init__(self, model: SequenceNetwork, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._score = partial(model.score, self._stack)

    @torch.inference_mode()
    def passes(self, requests: Sequence[Rendered], pack_tokens: int | None = None) -> Passes:
        distinct = distinct_by_length(requests)
        known = self._cached({sequence.key: len(sequence.tokens) for sequence in distinct})
        pending = [sequence for sequence in distinct if sequence.key not in known]
        lengths = [len(sequence.tokens) for sequence in pending]
        for start, end in self._split_passes(lengths, pack_tokens):
            if start:
                yield None
            sequences = pending[start:end]
            logits = self._in_lanes(self._score, sequences, lengths[start:end]).cpu()
            for key, row in split_logits(logits, sequences).items():
                known[key] = row
                self.cache.add(key, row)
        yield Scores(join_logits(known, requests).numpy(), [request.outcome_counts for request in requests])
