"""The model families, each one way of reading requests with one kind of backbone. It imports no torch.

To add one, implement `Family` in a package beside `tree`, with its own `Renderer`, `Rendered`, `Network`
and `Engine`. Give it a template in `spec.py`, with a `kind` and the next `version`. List it in `FAMILIES`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from branchwise.contract.requests import Question
from branchwise.errors import InputError
from branchwise.model.encoder.family import EncoderFamily
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import (
    Backbone,
    EncoderLayout,
    EngineSettings,
    ModelSpec,
    Shape,
    TemplateKind,
    Traits,
)
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.family import TreeFamily

if TYPE_CHECKING:
    from branchwise.model.compute import Compute
    from branchwise.model.engine import Engine
    from branchwise.model.network import Network


class Family(Protocol):
    """What every family of models provides. A `config` is the backbone's, as transformers reads it."""

    kinds: Mapping[TemplateKind, Traits]
    architectures: Collection[str]
    extra_files: Sequence[str]
    """Settings that a backbone may have beside its config. Without the first, it has none of them."""
    embedder_file: str
    """What only a backbone that was tuned to embed has. It is fetched with the tokenizer."""

    def refusal(self, config: Any) -> str | None:
        """Returns why it cannot run that backbone, or None if it can."""

    def new_spec(
        self, backbone: Backbone, pretrained: Any, config: Any, folder: Path, layout: EncoderLayout | None
    ) -> ModelSpec:
        """Describes a new model. `pretrained` is transformers' tokenizer, and `folder` has its files."""

    def adapt_to_embedder(
        self, spec: ModelSpec, pretrained: Any, config: Any, folder: Path, name: str
    ) -> None:
        """Has a new spec read an embedder or a reranker as that was trained to be read, or refuses it."""

    def renderer(self, spec: ModelSpec, tokenizer: SafeTokenizer) -> Renderer: ...

    def baseline_renderer(self, renderer: Renderer) -> Callable[[Any, Question], Rendered]:
        """Renders a state and a question for the untrained backbone, as a baseline."""

    def network(self, renderer: Renderer, weights: Path, compute: "Compute") -> "Network":
        """Loads the backbone in the folder `weights`, under a new head for the renderer's spec."""

    def engine(
        self, network: "Network", settings: EngineSettings, sibling: "Engine | None" = None
    ) -> "Engine":
        """Consumes `network`. It may share the weights of `sibling`, which has the same `weights_key`."""

    def shape(self, config: Any) -> Shape: ...

    def gpu_cache_bytes(
        self, shape: Shape, itemsize: int, path_tokens: int, settings: EngineSettings
    ) -> float:
        """Returns what an engine holds on a GPU besides weights and activations."""

    def create_stand_in(self, config: Any) -> tuple[Any, dict[str, Any]]:
        """Returns the config and the weights of a tiny random backbone that uses the same GPU kernels."""


FAMILIES: tuple[Family, ...] = (TreeFamily(), EncoderFamily())


def get_family(spec: ModelSpec) -> Family:
    return next(family for family in FAMILIES if spec.template.kind in family.kinds)


def get_traits(spec: ModelSpec) -> Traits:
    return get_family(spec).kinds[spec.template.kind]


def choose_family(config: Any, name: str = "") -> Family:
    """Returns the family that runs a backbone. `name` is for the error if none can."""
    # Most unknown architectures are causal, and the tree says what it lacks.
    family = next((family for family in FAMILIES if config.model_type in family.architectures), FAMILIES[0])
    reason = family.refusal(config)
    if reason is None:
        return family
    supported = ", ".join(kind for family in FAMILIES for kind in family.architectures)
    raise InputError(f"The backbone {name!r} is refused: {reason}. Supported: {supported}.")
