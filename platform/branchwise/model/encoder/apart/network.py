"""The trainable `apart` model.

Shapes: Q questions, K the most outcomes, S states, P options, R rows of the option table, L layers that are
read, E model width, C = E + 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.encoder.apart.head import ApartHead, text_vectors, window_sums
from branchwise.model.encoder.apart.render import (
    ApartQuestion,
    ApartRenderer,
    WindowedText,
    aparts,
    distinct_windows,
)
from branchwise.model.encoder.layers import LayerStack
from branchwise.model.encoder.network import EncoderNetwork, padded
from branchwise.model.linear import LinearChange, LinearNetwork, ReadStates
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import ModelSpec


def _pairs(batch: Sequence[Rendered]) -> list[tuple[WindowedText, ApartQuestion]]:
    return [
        (state, question)
        for request in aparts(batch)
        for state, questions in request.asked
        for question in questions
    ]


def _first_question(request: Rendered) -> ApartQuestion:
    return _pairs([request])[0][1]


def _distinct(batch: Sequence[Rendered]) -> tuple[list[WindowedText], list[ApartQuestion]]:
    pairs = _pairs(batch)
    states = {state.key: state for state, _ in pairs}
    questions = {question.key: question for _, question in pairs}
    return list(states.values()), list(questions.values())


class ApartNetwork(EncoderNetwork, LinearNetwork):
    """Its features are each state's for the head, and then the unit vectors of each question's texts."""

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
        blend = self.head.blend
        width = len(self._earlier_layers) * self.backbone.config.hidden_size
        self.head.blend = replace(blend, layers_DR=blend.layers_DR[:width])

    @property
    def _earlier_layers(self) -> list[int]:
        layers = self.spec.blend.layers if self.spec.blend else []
        return [layer for layer in layers if layer < self.backbone.config.num_hidden_layers]

    @property
    def taps(self) -> Sequence[int]:
        return self._earlier_layers if len(self.head.blend.layers_DR) else ()

    def _vectors(self, texts: Sequence[WindowedText], stack: LayerStack | None = None) -> Tensor:
        windows = distinct_windows(texts)
        sums = window_sums(stack or self.stack(), windows, self.renderer.template.pooling, self.device)
        return text_vectors(texts, windows, sums)

    def features(self, batch: Sequence[Rendered]) -> Tensor:
        states, questions = _distinct(batch)
        vectors = self._vectors([*states, *(text for question in questions for text in question.texts)])
        of_states = self.head.state_features(vectors[: len(states)], states)
        return torch.cat(
            [of_states, F.pad(vectors[len(states) :, -1], (0, of_states.shape[1] - vectors.shape[2]))]
        )

    def feature_rows(self, batch: Sequence[Rendered]) -> dict[bytes, int]:
        states, questions = _distinct(batch)
        rows = {state.key: 1 for state in states}
        return rows | {question.key: len(question.texts) for question in questions}

    def apply_head(self, features: Tensor, batch: Sequence[Rendered]) -> Tensor:
        states, questions = _distinct(batch)
        width = self.backbone.config.hidden_size
        classifiers_PC = self.head(features[len(states) :, :width], questions)
        logits_SP = features[: len(states), : width + 1] @ classifiers_PC.T
        if self.head.blend:
            rows_P = [row for question in questions for row in question.rows]
            logits_SP = logits_SP + features[: len(states), width + 1 :][:, rows_P]

        state_starts = {state.key: row * len(classifiers_PC) for row, state in enumerate(states)}
        sizes = [len(question.rows) for question in questions]
        keys = [question.key for question in questions]
        columns = dict(zip(keys, torch.arange(sum(sizes)).split(sizes), strict=True))
        cells = [state_starts[state.key] + columns[question.key] for state, question in _pairs(batch)]
        return padded(logits_SP.flatten()[torch.cat(cells).to(features.device)], list(map(len, cells)))

    def reference_logits(self, batch: Sequence[Rendered]) -> list[Tensor]:
        def read(text: WindowedText) -> Tensor:
            windows = [self.stock_states(window, self.taps).float() for window in text.windows]
            if self.renderer.template.pooling == "cls":
                windows = [
                    torch.cat([one[:, :-1], one[:1, -1:].expand(len(one), -1, -1)], 1) for one in windows
                ]
            return F.normalize(torch.cat(windows).mean(0), dim=1)

        def answer(state: WindowedText, question: ApartQuestion) -> Tensor:
            classifier_KC = self.head(torch.stack([read(text)[-1] for text in question.texts]), [question])
            vectors_LE = read(state)
            added_1R = self.head.blend.logits(vectors_LE[:-1].reshape(1, -1), [state.prose], [state.columns])
            return (
                classifier_KC[:, :-1] @ vectors_LE[-1]
                + classifier_KC[:, -1]
                + added_1R[0, list(question.rows)]
            )

        return [answer(*pair) for pair in _pairs(batch)]

    def state_vectors(self, batch: Sequence[Rendered]) -> Tensor:
        stack = LayerStack(self._stock(), taps=self._earlier_layers)
        return self._vectors([state for state, _ in _pairs(batch)], stack).flatten(1)

    def read_states(self, batch: Sequence[Rendered], vectors_ND: Tensor) -> ReadStates:
        states = [state for state, _ in _pairs(batch)]
        return ReadStates(vectors_ND, [state.prose for state in states], [state.columns for state in states])

    def classifier(self, request: Rendered) -> Tensor:
        question = _first_question(request)
        return self.head(self._vectors(question.texts)[:, -1], [question])

    def blend_logits(self, request: Rendered, states: ReadStates) -> Tensor:
        earlier_ND = states.vectors_ND[:, : -self.backbone.config.hidden_size]
        own = self.head.blend.keep_rows(_first_question(request).rows)
        return own.logits(earlier_ND, states.texts, states.columns)

    def weaken_opinion(self, share: float) -> None:
        self.head.weaken_opinion(share)

    def apply_changes(self, changes: Sequence[tuple[Rendered, Tensor, Tensor, LinearChange]]) -> None:
        self.head.apply_changes([(_first_question(change[0]), *change[1:]) for change in changes])
