"""Networks in which a question can get a probe: a linear head on the frozen states of one layer."""

from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from branchwise.model.network import Network
from branchwise.model.rendering import Rendered
from branchwise.model.spec import Probe


class ProbedNetwork(Network):
    """A network that answers with its spec's probes."""

    @property
    @abstractmethod
    def probe_weights(self) -> Sequence[Tensor]:
        """Each probe's, with a row for each outcome and the bias last."""

    @abstractmethod
    def use_probes(self, probes: Sequence[Probe], weights: Sequence[Tensor]) -> None:
        """Replaces all its probes."""

    @abstractmethod
    def read_for_probes(self, layers: Sequence[int], batch: Sequence[Rendered]) -> Tensor:
        """Returns a row for each question: what a probe at each layer would read, and then its logits."""
