"""Inference, as a scheduler sees it: rendered requests in, logits out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Iterable, Sequence
from operator import call
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from branchwise.model.compute import Compute
from branchwise.model.network import Network
from branchwise.model.rendering import Rendered, Renderer

if TYPE_CHECKING:
    import numpy as np

Logits = list[list[Tensor]]
"""For each request, each question's raw logits."""

BetweenPasses = Callable[..., Any]
"""Calls a function, with its arguments, at a moment when no pass is running."""


class LogitsAndVectors(list[Tensor]):
    """One request's logits, with a unit vector of its state, or of each prefix of a conversation."""

    def __init__(self, logits: Iterable[Tensor], vectors: "Sequence[np.ndarray]") -> None:
        super().__init__(logits)
        self.vectors = vectors


def vectors_in(logits: Sequence[Tensor]) -> "Sequence[np.ndarray]":
    return logits.vectors if isinstance(logits, LogitsAndVectors) else ()


class Engine(ABC):
    """A network rebuilt for speed. It is for one thread at a time."""

    renderer: Renderer
    compute: Compute
    cache: Container[bytes]
    """The keys of the parts that it need not compute again."""
    smallest_pass: ClassVar[int]
    """The size, in tokens, of the smallest passes that a request can be cut into."""
    tokens_computed = 0
    tokens_reused = 0
    setup_seconds = 0.0
    """The time spent on work that is done only once, such as capturing graphs."""
    encode_states: "Callable[[Sequence[Any]], Sequence[np.ndarray]] | None" = None
    """Where the guard needs a vector of each state and this engine makes none, what does."""

    def with_vectors(self, logits: Logits, states: Sequence[Sequence[Any]]) -> Logits:
        """Adds the vectors that the guard needs. `states` has each request's one, or its prefixes."""
        if not (self.encode_states and logits):
            return logits
        vectors = iter(self.encode_states([state for own in states for state in own]))
        return [
            LogitsAndVectors(rows, [next(vectors) for _ in own])
            for rows, own in zip(logits, states, strict=True)
        ]

    @abstractmethod
    def logits(self, requests: Sequence[Rendered]) -> Logits: ...

    @abstractmethod
    def passes(
        self, requests: Sequence[Rendered], pack_tokens: int | None = None
    ) -> Generator[Logits, None, None]:
        """Yields an empty list after each pass but the last, and then the logits."""

    @abstractmethod
    def warm_up(self, between_passes: BetweenPasses = call) -> None:
        """Does now whatever the first requests would otherwise wait for."""

    @property
    @abstractmethod
    def num_graphs(self) -> int:
        """How many shapes of pass it replays as CUDA graphs."""

    @abstractmethod
    def clear_cache(self) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Frees what it added to a backbone that it shares."""

    @abstractmethod
    def should_own_backbone(self, engines: Sequence["Engine"]) -> bool:
        """Whether its shared backbone is still optimised for a version that is not among `engines`."""

    @abstractmethod
    def own_backbone(self, network: Network, between_passes: BetweenPasses = call) -> None:
        """Optimises the shared backbone for this version, of which `network` is a fresh copy."""
