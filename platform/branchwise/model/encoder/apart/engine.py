"""Inference in the `apart` layout. With its questions cached, a request costs its state and one product.

Shapes: S states, P options, C the model's width plus 1.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from branchwise.model.encoder.apart.head import text_vectors, window_sums
from branchwise.model.encoder.apart.network import ApartNetwork
from branchwise.model.encoder.apart.render import (
    ApartQuestion,
    RenderedApart,
    WindowedText,
    aparts,
    distinct_windows,
)
from branchwise.model.encoder.engine import PACKS_AT_A_TIME, EncoderEngine
from branchwise.model.engine import Passes
from branchwise.model.rendering import Rendered
from branchwise.model.scores import Scores
from branchwise.model.spec import EngineSettings


class ApartEngine(EncoderEngine):
    """It caches each state's vector and blend logits, and each question's classifier."""

    def __init__(self, model: ApartNetwork, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._head = model.head
        pooling = model.renderer.template.pooling
        self._window_sums = partial(window_sums, self._stack, pooling=pooling, device=self.compute.device)

    def _group(self, requests: Sequence[Rendered]) -> Iterator[Sequence[Rendered]]:
        """Counts a question's tokens only where it first comes, so more questions cost a state nothing."""
        seen: set[int | bytes] = set()
        lengths = []
        for request in aparts(requests):
            lengths.append(0)
            for state, questions in request.asked:
                lengths[-1] += state.num_tokens
                if id(questions) not in seen:
                    lengths[-1] += sum(one.num_tokens for one in questions if one.key not in seen)
                    seen.update([id(questions), *(one.key for one in questions)])
        return (
            requests[start:end]
            for start, end in self._split_passes(lengths, PACKS_AT_A_TIME * self._pack_tokens)
        )

    @torch.inference_mode()
    def passes(self, requests: Sequence[Rendered], pack_tokens: int | None = None) -> Passes:
        asked = [pair for request in aparts(requests) for pair in request.asked]
        all_states = {state.key: state for state, _ in asked}
        # States that were rendered with the same questions share one list of them.
        menus = {id(questions): questions for _, questions in asked}
        all_questions = {question.key: question for questions in menus.values() for question in questions}
        known = self._cached({key: part.num_tokens for key, part in (all_states | all_questions).items()})
        states = [state for key, state in all_states.items() if key not in known]
        questions = [question for key, question in all_questions.items() if key not in known]
        texts = [*states, *(text for question in questions for text in question.texts)]

        windows = distinct_windows(texts)
        lengths = list(map(len, windows))
        sums = []
        for start, end in self._split_passes(lengths, pack_tokens):
            if start:
                yield None
            sums.append(self._in_lanes(self._window_sums, windows[start:end], lengths[start:end]))
        if texts:
            known |= self._remember(states, questions, text_vectors(texts, windows, _joined(sums)))
        yield _score(aparts(requests), menus, known)

    def _remember(
        self, states: Sequence[WindowedText], questions: Sequence[ApartQuestion], vectors: Tensor
    ) -> dict[bytes, Tensor]:
        features = self._head.state_features(vectors[: len(states)], states)
        fresh = {state.key: row for state, row in zip(states, features.unbind(), strict=True)}
        if questions:
            sizes = [len(question.rows) for question in questions]
            classifiers = self._head(vectors[len(states) :, -1], questions).split(sizes)
            fresh |= {question.key: rows for question, rows in zip(questions, classifiers, strict=True)}
        for key, entry in fresh.items():
            self.cache.add(key, entry)
        return fresh


def _joined(parts: list[Tensor]) -> Tensor:
    """Copying a lone classifier would cost a short request as much as using it."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _score(
    requests: Sequence[RenderedApart], menus: dict[int, Sequence[ApartQuestion]], known: dict[bytes, Tensor]
) -> Scores:
    """Makes one product for all the states that are asked the same questions."""
    asked = [pair for request in requests for pair in request.asked]
    keys = {menu: tuple(question.key for question in questions) for menu, questions in menus.items()}
    sizes = {menu: [len(question.rows) for question in questions] for menu, questions in menus.items()}
    features = torch.stack([known[state.key] for state, _ in asked])
    width = known[asked[0][1][0].key].shape[1]
    on_host = features.cpu().numpy()

    def multiply(rows: slice | list[int], questions: Sequence[ApartQuestion]) -> np.ndarray:
        classifiers_PC = _joined([known[question.key] for question in questions])
        logits_SP = (features[rows, :width] @ classifiers_PC.T).cpu().numpy()
        if on_host.shape[1] > width:
            logits_SP += on_host[rows, width:].take(np.concatenate([one.row_array for one in questions]), 1)
        return logits_SP

    if len(set(keys.values())) == 1:
        logits = multiply(slice(None), asked[0][1]).ravel()
    else:
        alike = defaultdict(list)
        for row, (_, questions) in enumerate(asked):
            alike[keys[id(questions)]].append(row)
        by_row: dict[int, np.ndarray] = {}
        for rows in alike.values():
            by_row.update(zip(rows, multiply(rows, asked[rows[0]][1]), strict=True))
        logits = np.concatenate([by_row[row] for row in range(len(asked))])
    counts = [
        sizes[id(request.asked[0][1])] if len(request.asked) == 1 else request.outcome_counts
        for request in requests
    ]
    return Scores(logits, counts, on_host[:, : width - 1])
