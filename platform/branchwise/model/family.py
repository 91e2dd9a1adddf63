"""The model families, each one way of reading requests with one kind of backbone. It imports no torch.

To add one, implement `Family` in a package beside `tree`, with its own `Renderer`, `Rendered`, `Network`
and `Engine`. Give it the next template version in `spec.Template`, and list it in `FAMILIES`.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from branchwise.contract.requests import Question
from branchwise.errors import InputError
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import EngineSettings, ModelSpec, Shape, Template
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.family import TreeFamily

if TYPE_CHECKING:
    from branchwise.model.compute import Compute
    from branchwise.model.engine import Engine
    from branchwise.model.network import Network


class Family(Protocol):
    """What every family of models provides. A `config` is the backbone's, as transformers reads it."""

    architectures: Collection[str]

    def refusal(self, config: Any) -> str | None:
        """Returns why it cannot run that backbone, or None if it can."""

    def template(self, pretrained: Any, tokenizer: SafeTokenizer, config: Any) -> Template:
        """Chooses a new model's special tokens. `pretrained` is transformers' tokenizer."""

    def renderer(self, spec: ModelSpec, tokenizer: SafeTokenizer) -> Renderer: ...

    def letter_renderer(self, renderer: Renderer) -> Callable[[Any, Question], Rendered]:
        """Renders a state and a question for the untrained backbone, as a baseline."""

    def network(
        self, spec: ModelSpec, tokenizer: SafeTokenizer, weights: Path, compute: "Compute"
    ) -> "Network":
        """Loads the backbone in the folder `weights`, under a new head."""

    def engine(
        self, network: "Network", settings: EngineSettings, sibling: "Engine | None" = None
    ) -> "Engine":
        """Consumes `network`. It may share the weights of `sibling`, which has the same `weights_key`."""

    def shape(self, config: Any) -> Shape: ...

    def gpu_cache_bytes(
        self, shape: Shape, itemsize: int, path_tokens: int, settings: EngineSettings
    ) -> float:
        """Returns what an engine holds on a GPU besides weights and activations."""

    def write_stand_in(self, config: Any, folder: Path) -> None:
        """Writes a tiny random backbone that uses the same GPU kernels."""


# By the template version that their checkpoints store.
FAMILIES: dict[int, Family] = {1: TreeFamily()}


def family_of(spec: ModelSpec) -> Family:
    return FAMILIES[spec.template.version]


def family_for(config: Any, name: str = "") -> Family:
    """Returns the first family that can run a backbone. `name` is for the error if none can."""
    reasons = []
    for family in FAMILIES.values():
        reason = family.refusal(config)
        if reason is None:
            return family
        reasons.append(reason)
    supported = ", ".join(kind for family in FAMILIES.values() for kind in family.architectures)
    raise InputError(f"The backbone {name!r} is refused: {'; '.join(reasons)}. Supported: {supported}.")
