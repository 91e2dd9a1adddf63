"""Encoders as a `Family`. Whatever needs torch is imported only when it is called for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from branchwise.contract.requests import Question
from branchwise.model.encoder import template
from branchwise.model.encoder.apart.render import ApartRenderer
from branchwise.model.encoder.architectures import ARCHITECTURES, compute_shape, inner_width_key, refusal
from branchwise.model.encoder.joint.laya import LayaRenderer
from branchwise.model.encoder.joint.render import JointRenderer
from branchwise.model.encoder.pair.render import PairRenderer
from branchwise.model.rendering import Query, Rendered, Renderer
from branchwise.model.spec import (
    ENCODER_CACHE_MB,
    Backbone,
    EncoderLayout,
    EngineSettings,
    Limits,
    ModelSpec,
    Shape,
    TemplateKind,
    Traits,
)
from branchwise.model.tokenizer import SafeTokenizer

if TYPE_CHECKING:
    from branchwise.model.compute import Compute
    from branchwise.model.engine import Engine
    from branchwise.model.network import Network

_RENDERERS: dict[TemplateKind, type[Renderer]] = {
    "apart": ApartRenderer,
    "joint": JointRenderer,
    "laya": LayaRenderer,
    "pair": PairRenderer,
}


class EncoderFamily:
    """The family of bidirectional encoders, in the `apart`, `joint` and `pair` layouts."""

    kinds: Mapping[TemplateKind, Traits] = {
        "apart": Traits(is_encoder=True, embeds_states=True),
        "joint": Traits(is_encoder=True, has_deep_head=True),
        "laya": Traits(is_encoder=True, has_deep_head=True, is_imported=True),
        "pair": Traits(is_encoder=True, has_pretrained_head=True),
    }
    architectures: Collection[str] = tuple(ARCHITECTURES)
    refusal = staticmethod(refusal)
    adapt_to_embedder = staticmethod(template.adapt_to_embedder)
    shape = staticmethod(compute_shape)
    extra_files: Sequence[str] = template.FILES
    embedder_file = template.MODULES

    def new_spec(
        self, backbone: Backbone, pretrained: Any, config: Any, folder: Path, layout: EncoderLayout | None
    ) -> ModelSpec:
        layout = layout or ("pair" if template.scores_pairs(config) else "apart")
        chosen = template.new_template(pretrained, config, folder, layout)
        limits = Limits()
        if layout != "apart":
            limits.path_tokens = min(limits.path_tokens, chosen.window)
        return ModelSpec(backbone=backbone, template=chosen, canonical_order=True, limits=limits)

    def renderer(self, spec: ModelSpec, tokenizer: SafeTokenizer) -> Renderer:
        return _RENDERERS[spec.template.kind](tokenizer, spec)

    def baseline_renderer(self, renderer: Renderer) -> Callable[[Any, Question], Rendered]:
        return lambda state, question: renderer.render(Query(state, {"q": question}))

    def network(self, renderer: Renderer, weights: Path, compute: "Compute") -> "Network":
        from branchwise.model.encoder.apart.network import ApartNetwork
        from branchwise.model.encoder.joint.network import JointNetwork
        from branchwise.model.encoder.pair.network import PairNetwork

        if isinstance(renderer, ApartRenderer):
            return ApartNetwork(renderer, weights, compute)
        network = PairNetwork if isinstance(renderer, PairRenderer) else JointNetwork
        return network(renderer, weights, compute)

    def engine(
        self, network: "Network", settings: EngineSettings, sibling: "Engine | None" = None
    ) -> "Engine":
        from branchwise.model.encoder.apart.engine import ApartEngine
        from branchwise.model.encoder.apart.network import ApartNetwork
        from branchwise.model.encoder.network import SequenceNetwork
        from branchwise.model.encoder.sequence_engine import SequenceEngine

        if isinstance(network, ApartNetwork):
            return ApartEngine(network, settings)
        assert isinstance(network, SequenceNetwork)
        return SequenceEngine(network, settings)

    def gpu_cache_bytes(
        self, shape: Shape, itemsize: int, path_tokens: int, settings: EngineSettings
    ) -> float:
        return (ENCODER_CACHE_MB if settings.cache_mb is None else settings.cache_mb) * 2**20

    def create_stand_in(self, config: Any) -> tuple[Any, dict[str, Any]]:
        from transformers import AutoModel

        width = self.shape(config).head_width
        small = config.from_dict(config.to_dict())
        small.hidden_size = width
        small.num_attention_heads = 1
        small.num_hidden_layers = 2
        setattr(small, inner_width_key(config), width)
        if kinds := getattr(config, "layer_types", None):
            small.layer_types = [min(kinds), max(kinds)]
        return small, AutoModel.from_config(small).state_dict()
