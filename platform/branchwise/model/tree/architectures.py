"""The architectures that the token tree can run, how they differ, and why it refuses the others."""

from dataclasses import dataclass
from typing import Any

from branchwise.model.spec import Shape, SnapshotShape


@dataclass(frozen=True)
class Architecture:
    """How an architecture departs from Llama, in ways that its modules do not show."""

    norm_offset: float = 0.0
    """Gemma stores a norm's scale as its distance from 1."""
    has_window_in_config: bool = False
    """Whether the config holds the sliding window. Otherwise each attention module has its own, or none."""
    has_two_rope_rates: bool = False
    """Gemma 3 turns its sliding and its full layers at different rates."""
    is_hybrid: bool = False
    """Whether some layers are gated delta nets. Qwen3.5's others gate their attention's output."""


_GEMMA_3 = Architecture(norm_offset=1.0, has_two_rope_rates=True)
_QWEN_3_5 = Architecture(norm_offset=1.0, is_hybrid=True)
LINEAR = "linear_attention"

ARCHITECTURES = {
    "llama": Architecture(),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "qwen3_5": _QWEN_3_5,
    "qwen3_5_text": _QWEN_3_5,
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
    if ARCHITECTURES.get(whole.model_type, Architecture()).is_hybrid:
        if "full_attention" not in config.layer_types:
            return "it has no full-attention layer"
        layer_types.discard(LINEAR)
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


def _linear_sizes(config: Any) -> tuple[int, int]:
    """Returns the widths of a linear layer's convolved channels and of its values."""
    values = config.linear_num_value_heads * config.linear_value_head_dim
    return 2 * config.linear_num_key_heads * config.linear_key_head_dim + values, values


def snapshot_shape(config: Any) -> SnapshotShape | None:
    """Returns the sizes of what the linear layers remember of one path, or None if there are none."""
    if not (ARCHITECTURES[config.model_type].is_hybrid and LINEAR in config.layer_types):
        return None
    return SnapshotShape(
        [number for number, kind in enumerate(config.layer_types) if kind == LINEAR],
        (config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim),
        (config.linear_conv_kernel_dim - 1, _linear_sizes(config)[0]),
    )


def compute_shape(config: Any) -> Shape:
    """Returns the sizes. Those of a hybrid's layer are the larger kind's."""
    is_hybrid = ARCHITECTURES[config.model_type].is_hybrid
    width = config.hidden_size
    inner = config.intermediate_size
    layers = config.num_hidden_layers
    head_width = int(getattr(config, "head_dim", None) or width // config.num_attention_heads)
    queries = config.num_attention_heads * head_width
    keys = config.num_key_value_heads * head_width
    # Each matrix has the model's width on one side, and these on the other.
    attention = [2 * queries if is_hybrid else queries, queries, keys, keys, *[inner] * 3]
    each_layer = [attention] * layers
    mixer_activations = 2 * queries + 4 * keys
    if is_hybrid:
        channels, values = _linear_sizes(config)
        linear = [channels, values, values, *[config.linear_num_value_heads] * 2, *[inner] * 3]
        each_layer = [linear if kind == LINEAR else attention for kind in config.layer_types]
        mixer_activations = 2 * (8 * channels + 12 * values)  # twice, since they are in fp32
    embeddings = config.vocab_size * width
    return Shape(
        layers=layers,
        width=width,
        head_width=head_width,
        keys=keys,
        layer=width * max(map(sum, each_layer)),
        embeddings=embeddings,
        weights=width * sum(map(sum, each_layer)) + embeddings * (1 if config.tie_word_embeddings else 2),
        lora_weights_per_rank=sum(width + side for sides in each_layer for side in sides),
        activations=4 * inner + 8 * width + mixer_activations,
        linear_layers=config.layer_types.count(LINEAR) if is_hybrid else 0,
        snapshot=snapshot_shape(config),
    )
