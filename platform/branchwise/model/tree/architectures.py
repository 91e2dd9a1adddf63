"""The architectures that the token tree can run, how they differ, and why it refuses the others."""

from dataclasses import dataclass
from typing import Any

from branchwise.model.spec import Shape


@dataclass(frozen=True)
class Architecture:
    """How an architecture departs from Llama, in ways that its modules do not show."""

    norm_offset: float = 0.0
    """Gemma stores a norm's scale as its distance from 1."""
    has_window_in_config: bool = False
    """Whether the config holds the sliding window. Otherwise each attention module has its own, or none."""
    has_two_rope_rates: bool = False
    """Gemma 3 turns its sliding and its full layers at different rates."""


_GEMMA_3 = Architecture(norm_offset=1.0, has_two_rope_rates=True)

ARCHITECTURES = {
    "llama": Architecture(),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "mistral": Architecture(has_window_in_config=True),
    "gemma": Architecture(norm_offset=1.0),
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
}


def refusal(whole: Any) -> str | None:
    """Returns why the tree could not keep that backbone's questions apart, or None if it can."""
    config = whole.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_rope = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    rope_types = {str(parameters.get("rope_type")) for parameters in per_layer_rope} & {"dynamic", "longrope"}
    if layer_types:
        return f"its {min(layer_types)} layers would carry one question into the next"
    if rope_types:
        return f"its {min(rope_types)} RoPE lets the longest request in a pass change the others' answers"
    if getattr(config, "attn_logit_softcapping", None):
        return "it soft-caps attention logits, which tree attention does not do"
    if getattr(config, "use_bidirectional_attention", False):
        return "its attention is bidirectional, so a state would see its questions"
    if whole.model_type not in ARCHITECTURES:
        return f"its architecture, {whole.model_type}, has not been checked for isolation"
    return None


def shape_of(config: Any) -> Shape:
    width = config.hidden_size
    inner = config.intermediate_size
    layers = config.num_hidden_layers
    head_width = int(getattr(config, "head_dim", None) or width // config.num_attention_heads)
    queries = config.num_attention_heads * head_width
    keys = config.num_key_value_heads * head_width
    matrices = [(width, queries)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
    layer = sum(rows * columns for rows, columns in matrices)
    embeddings = config.vocab_size * width
    return Shape(
        layers=layers,
        width=width,
        head_width=head_width,
        keys=keys,
        layer=layer,
        embeddings=embeddings,
        weights=layers * layer + embeddings * (1 if config.tie_word_embeddings else 2),
        lora_weights_per_rank=layers * sum(rows + columns for rows, columns in matrices),
        activations=4 * inner + 8 * width + 2 * queries + 4 * keys,
    )
