"""The token tree as a `Family`. Whatever needs torch is imported only when it is called for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from branchwise.contract.requests import Question
from branchwise.errors import InputError
from branchwise.model.rendering import Rendered, Renderer
from branchwise.model.spec import (
    Backbone,
    EncoderLayout,
    EngineSettings,
    Limits,
    ModelSpec,
    Shape,
    Template,
    TemplateKind,
    Traits,
)
from branchwise.model.tokenizer import SafeTokenizer
from branchwise.model.tree.architectures import ARCHITECTURES, compute_shape, refusal
from branchwise.model.tree.foreign.brackets import BracketRenderer
from branchwise.model.tree.foreign.chat import ChatRenderer
from branchwise.model.tree.foreign.jinja import JinjaRenderer
from branchwise.model.tree.letters import LetterRenderer
from branchwise.model.tree.render import TreeRenderer

if TYPE_CHECKING:
    from branchwise.model.compute import Compute
    from branchwise.model.engine import Engine
    from branchwise.model.network import Network

_RENDERERS: dict[TemplateKind, type[Renderer]] = {
    "tree": TreeRenderer,
    "chat": ChatRenderer,
    "brackets": BracketRenderer,
    "jinja": JinjaRenderer,
}


class TreeFamily:
    """The family of causal language models that answer every question in one token tree."""

    kinds: Mapping[TemplateKind, Traits] = {
        "tree": Traits(has_readouts=True),
        **dict.fromkeys(("chat", "brackets", "jinja"), Traits(takes_probes=True, is_imported=True)),
    }
    architectures: Collection[str] = tuple(ARCHITECTURES)
    refusal = staticmethod(refusal)
    shape = staticmethod(compute_shape)
    extra_files: Sequence[str] = ()
    embedder_file = "modules.json"

    def new_spec(
        self, backbone: Backbone, pretrained: Any, config: Any, folder: Path, layout: EncoderLayout | None
    ) -> ModelSpec:
        if layout:
            raise InputError(
                f"`layout` is for encoders, and {backbone.name} is a causal model. Leave it out."
            )
        return ModelSpec(
            backbone=backbone,
            template=self._template(pretrained, config),
            canonical_order=True,
            limits=Limits(path_tokens=min(Limits().path_tokens, config.max_position_embeddings)),
        )

    def _template(self, pretrained: Any, config: Any) -> Template:
        """Chooses as delimiter a special token that text cannot spell, if possible one with no other job."""
        tokenizer = SafeTokenizer(pretrained.backend_tokenizer)
        in_use = {pretrained.bos_token_id, pretrained.eos_token_id, pretrained.pad_token_id}
        chat_template = str(pretrained.chat_template or "")
        spellings = {
            token_id: token.content
            for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()
            if token.special and token_id < config.vocab_size and token_id != pretrained.unk_token_id
        }
        unforgeable = [
            token_id
            for token_id, spelling in spellings.items()
            if token_id not in tokenizer.encode(f"{spelling} {spelling} a{spelling}")
        ]
        if not unforgeable:
            raise InputError(
                "The backbone's tokenizer has no special token that text cannot produce, so a request could "
                "forge a delimiter. Choose another backbone."
            )

        def suitability(token_id: int) -> tuple[bool, bool, int]:
            # Among equals the last wins: vocabularies put their never-used tokens at the end.
            return token_id not in in_use, spellings[token_id] not in chat_template, token_id

        delimiter = max(unforgeable, key=suitability)
        return Template(start_token=pretrained.bos_token_id, delimiter_token=delimiter)

    def adapt_to_embedder(
        self, spec: ModelSpec, pretrained: Any, config: Any, folder: Path, name: str
    ) -> None:
        if (folder / self.embedder_file).is_file():
            raise InputError(
                f"The backbone {spec.backbone.name!r} is refused: it is a causal model that was tuned to "
                "embed or rank texts, so it no longer predicts words. Name the language model that it came "
                "from, or an encoder."
            )

    def renderer(self, spec: ModelSpec, tokenizer: SafeTokenizer) -> Renderer:
        return _RENDERERS[spec.template.kind](tokenizer, spec)

    def baseline_renderer(self, renderer: Renderer) -> Callable[[Any, Question], Rendered]:
        return LetterRenderer(renderer.tokenizer, renderer.spec).render

    def network(self, renderer: Renderer, weights: Path, compute: "Compute") -> "Network":
        from branchwise.model.tree.network import TreeNetwork

        return TreeNetwork(renderer, weights, compute)

    def engine(
        self, network: "Network", settings: EngineSettings, sibling: "Engine | None" = None
    ) -> "Engine":
        from branchwise.model.tree.engine.engine import TreeEngine

        compute = network.compute
        if isinstance(sibling, TreeEngine) and sibling.compute == compute and not compute.is_int8:
            return TreeEngine(network, settings, sibling.shared)
        return TreeEngine(network, settings)

    def gpu_cache_bytes(
        self, shape: Shape, itemsize: int, path_tokens: int, settings: EngineSettings
    ) -> float:
        from branchwise.model.tree.engine.cache import WORKING_SNAPSHOTS
        from branchwise.model.tree.engine.shared import DEFAULT_CACHE_MB, working_tokens

        bytes_per_layer = 2 * shape.keys * itemsize
        cache_mb = DEFAULT_CACHE_MB["cuda"] if settings.cache_mb is None else settings.cache_mb
        layers = shape.layers - shape.linear_layers
        working = working_tokens(path_tokens, settings.pack_tokens) * layers * bytes_per_layer
        # One layer's past is gathered and then copied, padded to as much as four times its length.
        past = 2 * 4 * path_tokens * bytes_per_layer
        snapshots = (1 + WORKING_SNAPSHOTS) * shape.snapshot.num_bytes if shape.snapshot else 0
        return cache_mb * 2**20 + working + past + snapshots

    def create_stand_in(self, config: Any) -> tuple[Any, dict[str, Any]]:
        from transformers import AutoModelForCausalLM

        width = 2 * config.num_attention_heads
        small = {
            "hidden_size": width,
            "intermediate_size": width,
            "num_hidden_layers": 2,
            "head_dim": self.shape(config).head_width,
            "tie_word_embeddings": True,
        }
        if kinds := getattr(config, "layer_types", None):
            small["layer_types"] = [min(kinds), max(kinds)]
        model = AutoModelForCausalLM.from_config(config.from_dict(config.to_dict() | small))
        return model.config, model.model.state_dict(prefix="model.")
