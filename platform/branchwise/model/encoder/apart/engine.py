"""Inference in the `apart` layout. With its questions cached, a request costs its state and one product.

Shapes: S states, P options, C the model's width plus 1.
"""

from collections import defaultdict
from collections.abc import Generator, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap

import numpy as np
import torch
from torch import Tensor

from branchwise.model.encoder.apart.head import distinct_windows, text_vectors, window_sums, with_ones
from branchwise.model.encoder.apart.network import ApartNetwork
from branchwise.model.encoder.apart.render import ApartQuestion, RenderedApart, WindowedText, aparts
from branchwise.model.encoder.engine import EncoderEngine
from branchwise.model.engine import Logits, LogitsAndVectors
from branchwise.model.rendering import Rendered
from branchwise.model.spec import EngineSettings


class ApartEngine(EncoderEngine):
    """It caches each state's vector and each question's classifier."""

    def __init__(self, model: ApartNetwork, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._head = model.head
        pooling = model.renderer.template.pooling
        self._window_sums = partial(window_sums, self._stack, pooling=pooling, device=self.compute.device)

    @torch.inference_mode()
    def passes(
        self, requests: Sequence[Rendered], pack_tokens: int | None = None
    ) -> Generator[Logits, None, None]:
        asked = [pair for request in aparts(requests) for pair in request.asked]
        all_states = {state.key: state for state, _ in asked}
        all_questions = {question.key: question for _, questions in asked for question in questions}
        known = self._cached({key: part.num_tokens for key, part in (all_states | all_questions).items()})
        states = [state for key, state in all_states.items() if key not in known]
        questions = [question for key, question in all_questions.items() if key not in known]
        texts = [*states, *(text for question in questions for text in question.texts)]

        windows = distinct_windows(texts)
        lengths = list(map(len, windows))
        sums = []
        for start, end in self._cuts(lengths, pack_tokens):
            if start:
                yield []
            sums.append(self._in_lanes(self._window_sums, windows[start:end], lengths[start:end]))
        if texts:
            known |= self._remember(states, questions, text_vectors(texts, windows, _joined(sums)))
        yield _logits(aparts(requests), known)

    def _remember(
        self, states: Sequence[WindowedText], questions: Sequence[ApartQuestion], vectors: Tensor
    ) -> dict[bytes, Tensor]:
        state_vectors_SC = with_ones(vectors[: len(states)])
        fresh = {state.key: vector for state, vector in zip(states, state_vectors_SC.unbind(), strict=True)}
        if questions:
            sizes = [len(question.rows) for question in questions]
            classifiers = self._head(vectors[len(states) :], questions).split(sizes)
            fresh |= {question.key: rows for question, rows in zip(questions, classifiers, strict=True)}
        for key, entry in fresh.items():
            self.cache.add(key, entry)
        return fresh


def _joined(parts: list[Tensor]) -> Tensor:
    """Copying a lone classifier would cost a short request as much as using it."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _logits(requests: Sequence[RenderedApart], known: dict[bytes, Tensor]) -> Logits:
    """Returns the logits, with one product for all the states that are asked the same questions."""
    asked = [pair for request in requests for pair in request.asked]
    places_by_questions = defaultdict(list)
    for place, (_, questions) in enumerate(asked):
        places_by_questions[tuple(question.key for question in questions)].append(place)
    rows: dict[int, Sequence[Tensor]] = {}
    vectors: dict[int, np.ndarray] = {}
    for keys, places in places_by_questions.items():
        classifiers = [known[key] for key in keys]
        states_SC = torch.stack([known[asked[place][0].key] for place in places])
        logits_SP = (states_SC @ _joined(classifiers).T).cpu()
        by_question = (part.unbind() for part in logits_SP.split(list(map(len, classifiers)), 1))
        rows.update(zip(places, zip(*by_question, strict=True), strict=True))
        vectors.update(zip(places, states_SC.cpu().numpy()[:, :-1], strict=True))
    ends = accumulate((len(request.asked) for request in requests), initial=0)
    return [
        LogitsAndVectors((row for place in own for row in rows[place]), [vectors[place] for place in own])
        for own in starmap(range, pairwise(ends))
    ]
