"""Inference, as a scheduler sees it: rendered requests in, logits out. It imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from operator import call
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.scores import Scores

if TYPE_CHECKING:
    from branchwise.model.compute import Compute
    from branchwise.model.network import Network

BetweenPasses = Callable[..., Any]
"""Calls a function, with its arguments, at a moment when no pass is running."""

EncodeStates = Callable[[Sequence[Any]], np.ndarray]
Passes = Generator[Scores | None, None, None]


class Engine(ABC):
    """A network rebuilt for speed. It is for one thread at a time."""

    renderer: Renderer
    compute: "Compute"
    cache: Container[bytes]
    """The keys of the parts that it need not compute again."""
    min_pass_tokens: ClassVar[int]
    """The size, in tokens, of the smallest passes that a request can be split into."""
    tokens_computed = 0
    tokens_reused = 0
    setup_seconds = 0.0
    """The time spent on work that is done only once, such as capturing graphs."""
    encode_states: EncodeStates | None = None
    """Where the guard needs a vector of each state and this engine makes none, what does."""

    def add_vectors(self, scores: Scores, states: Sequence[Any]) -> Scores:
        """Adds the vectors that the guard needs. `states` has each request's one, or its prefixes."""
        return (
            replace(scores, vectors=self.encode_states(states)) if self.encode_states and states else scores
        )

    def logits(self, requests: Sequence[Rendered]) -> Scores:
        return self._run_passes(requests)

    def _run_passes(self, requests: Sequence[Rendered], pack_tokens: int | None = None) -> Scores:
        passes = (self.passes(group, pack_tokens) for group in self._group(requests))
        return Scores.join(filter(None, chain.from_iterable(passes)))

    @abstractmethod
    def _group(self, requests: Sequence[Rendered]) -> Iterable[Sequence[Rendered]]:
        """Divides requests, in order, into those whose parts are merged."""

    @abstractmethod
    def passes(self, requests: Sequence[Rendered], pack_tokens: int | None = None) -> Passes:
        """Yields None after each pass but the last, and then the scores."""

    @abstractmethod
    def warm_up(self, between_passes: BetweenPasses = call) -> None:
        """Does now whatever the first requests would otherwise wait for."""

    @property
    @abstractmethod
    def num_graphs(self) -> int:
        """How many shapes of pass it replays as CUDA graphs."""

    @abstractmethod
    def clear_cache(self) -> None: ...

    def release(self) -> None:
        """Frees what only this version uses. Its backbone may be shared with others."""
        self.clear_cache()

    def should_own_backbone(self, engines: Sequence["Engine"]) -> bool:
        """Whether its shared backbone is still optimised for a version that is not among `engines`."""
        return False

    def own_backbone(self, network: "Network", between_passes: BetweenPasses = call) -> None:
        """Optimises the shared backbone for this version, of which `network` is a fresh copy."""
        raise NotImplementedError
