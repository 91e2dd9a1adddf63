"""The encoders that the family can run, where each keeps its modules, and why it refuses the others."""

from dataclasses import dataclass, replace
from typing import Any

from branchwise.model.spec import Shape


@dataclass(frozen=True)
class EncoderArchitecture:
    """The paths of an architecture's modules: `layers` in the model, and the others in each layer."""

    layers: str
    query_key_value: tuple[str, ...]
    output: str
    attention_norm: str
    up: str
    activation: str
    down: str
    feed_forward_norm: str
    classifier: tuple[str, ...]
    """The steps of its head for sequences: paths in the classifying model, and activations by name."""
    has_pooler: bool = True
    counts_positions_from_padding: bool = False
    """RoBERTa's first position is the one after the padding token's id."""
    has_relative_bias: bool = False
    is_modern: bool = False
    """ModernBERT has RoPE, sliding windows, a gated feed-forward, and its norms first."""


_BERT = EncoderArchitecture(
    layers="encoder.layer",
    query_key_value=("attention.self.query", "attention.self.key", "attention.self.value"),
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    down="output.dense",
    feed_forward_norm="output.LayerNorm",
    classifier=("bert.pooler.dense", "tanh", "classifier"),
)
_ROBERTA = replace(
    _BERT, classifier=("classifier.dense", "tanh", "classifier.out_proj"), counts_positions_from_padding=True
)

ARCHITECTURES = {
    "bert": _BERT,
    "distilbert": EncoderArchitecture(
        layers="transformer.layer",
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        activation="ffn.activation",
        down="ffn.lin2",
        feed_forward_norm="output_layer_norm",
        classifier=("pre_classifier", "relu", "classifier"),
        has_pooler=False,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        query_key_value=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        has_relative_bias=True,
    ),
    "modernbert": EncoderArchitecture(
        layers="layers",
        query_key_value=("attn.Wqkv",),
        output="attn.Wo",
        attention_norm="attn_norm",
        up="mlp.Wi",
        activation="mlp.act",
        down="mlp.Wo",
        feed_forward_norm="mlp_norm",
        classifier=("head.dense", "head.act", "head.norm", "classifier"),
        has_pooler=False,
        is_modern=True,
    ),
}


def refusal(config: Any) -> str | None:
    """Returns why the family could not compute what the stock model does, or None if it can."""
    if getattr(config, "is_decoder", False):
        return "it is set up as a decoder"
    positions = getattr(config, "position_embedding_type", "absolute")
    if positions in ("relative_key", "relative_key_query", "rotary", "alibi"):
        return f"its {positions} positions are not those of {config.model_type}"
    for parameters in (getattr(config, "rope_parameters", None) or {}).values():
        if isinstance(parameters, dict) and parameters.get("rope_type") in ("dynamic", "longrope"):
            return "its RoPE lets the longest request in a pass change the others' answers"
    return None


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def first_position(config: Any) -> int:
    return config.pad_token_id + 1 if ARCHITECTURES[config.model_type].counts_positions_from_padding else 0


def get_context(config: Any) -> int:
    """Returns the most tokens in one sequence."""
    return int(config.max_position_embeddings) - first_position(config)


def inner_width_key(config: Any) -> str:
    return "hidden_dim" if config.model_type == "distilbert" else "intermediate_size"


def compute_shape(config: Any) -> Shape:
    width = config.hidden_size
    inner = getattr(config, inner_width_key(config))
    up = 2 * inner if ARCHITECTURES[config.model_type].is_modern else inner
    layers = config.num_hidden_layers
    matrices = [(width, width)] * 4 + [(width, up), (inner, width)]
    layer = sum(rows * columns for rows, columns in matrices)
    embeddings = config.vocab_size * width
    return Shape(
        layers=layers,
        width=width,
        head_width=width // config.num_attention_heads,
        keys=width,
        layer=layer,
        embeddings=embeddings,
        weights=layers * layer + embeddings,
        lora_weights_per_rank=layers * sum(rows + columns for rows, columns in matrices),
        activations=2 * up + 14 * width,
    )
