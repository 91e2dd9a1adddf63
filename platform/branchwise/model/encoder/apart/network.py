"""The trainable `apart` model.

Shapes: Q questions, K the most outcomes, S states, P options, E model width, C = E + 1.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.encoder.apart.head import (
    ApartHead,
    distinct_windows,
    text_vectors,
    window_sums,
    with_ones,
)
from branchwise.model.encoder.apart.render import ApartQuestion, ApartRenderer, WindowedText, aparts
from branchwise.model.encoder.network import EncoderNetwork, padded
from branchwise.model.network import LinearNetwork
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import ModelSpec


def _pairs(batch: Sequence[Rendered]) -> list[tuple[WindowedText, ApartQuestion]]:
    return [
        (state, question)
        for request in aparts(batch)
        for state, questions in request.asked
        for question in questions
    ]


def _distinct(batch: Sequence[Rendered]) -> tuple[list[WindowedText], list[ApartQuestion]]:
    pairs = _pairs(batch)
    states = {state.key: state for state, _ in pairs}
    questions = {question.key: question for _, question in pairs}
    return list(states.values()), list(questions.values())


class ApartNetwork(EncoderNetwork, LinearNetwork):
    """Its features are unit vectors: each state's, and then those of each question's texts."""

    head: ApartHead
    renderer: ApartRenderer

    def __init__(self, renderer: Renderer, weights: Path, compute: Compute) -> None:
        super().__init__(renderer, weights, compute)
        self.head = ApartHead(self.backbone.config.hidden_size, self.renderer.table.num_rows)
        self.eval()

    def use_spec(self, spec: ModelSpec) -> None:
        earlier = self.renderer
        super().use_spec(spec)
        if spec.questions != earlier.spec.questions:
            self.head.keep_rows(self.renderer.table.match_rows(earlier.table))

    def _vectors(self, texts: Sequence[WindowedText]) -> Tensor:
        windows = distinct_windows(texts)
        sums = window_sums(self.stack(), windows, self.renderer.template.pooling, self.device)
        return text_vectors(texts, windows, sums)

    def features(self, batch: Sequence[Rendered]) -> Tensor:
        states, questions = _distinct(batch)
        return self._vectors([*states, *(text for question in questions for text in question.texts)])

    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        states, questions = _distinct(batch)
        rows = {state.key: 1 for state in states}
        return rows | {question.key: len(question.texts) for question in questions}

    def apply_head(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        states, questions = _distinct(batch)
        classifiers_PC = self.head(features[len(states) :], questions)
        logits_SP = with_ones(features[: len(states)]) @ classifiers_PC.T

        state_starts = {state.key: row * len(classifiers_PC) for row, state in enumerate(states)}
        sizes = [len(question.rows) for question in questions]
        keys = [question.key for question in questions]
        columns = dict(zip(keys, torch.arange(sum(sizes)).split(sizes), strict=True))
        cells = [state_starts[state.key] + columns[question.key] for state, question in _pairs(batch)]
        return padded(logits_SP.flatten()[torch.cat(cells).to(features.device)], list(map(len, cells)))

    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        def vector(text: WindowedText) -> Tensor:
            states = [self.stock_states(window).float() for window in text.windows]
            if self.renderer.template.pooling == "cls":
                states = [window[:1].expand_as(window) for window in states]
            return F.normalize(torch.cat(states).mean(0), dim=0)

        return [
            self.head(torch.stack(list(map(vector, question.texts))), [question]) @ with_ones(vector(state))
            for state, question in _pairs(batch)
        ]

    def state_vectors(self, batch: Sequence[Rendered]) -> Tensor:
        return self._vectors([state for state, _ in _pairs(batch)])

    def classifier(self, request: Rendered) -> Tensor:
        _, question = _pairs([request])[0]
        return self.head(self._vectors(question.texts), [question])

    def weaken_opinion(self, share: float) -> None:
        self.head.weaken_opinion(share)

    def shift_classifier(self, request: Rendered, change_KC: Tensor) -> None:
        _, question = _pairs([request])[0]
        self.head.shift(question, change_KC)
