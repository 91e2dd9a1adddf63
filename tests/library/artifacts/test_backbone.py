import pytest
from transformers import AutoConfig

from branchwise import Decider, InputError
from branchwise.artifacts.backbones import describe_backbone
from tiny import save_backbone

LONG_ROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("qwen3_next", {}, "linear_attention layers would carry"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("llama", {"rope_parameters": LONG_ROPE}, "longrope RoPE"),
        ("gemma2", {}, "soft-caps"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gpt2", {}, "gpt2, has not been checked"),
    ],
)
def test_backbones_that_would_break_isolation_are_refused_by_name(tmp_path, family, settings, reason):
    AutoConfig.for_model(family, **settings).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{tmp_path.name}.*refused.*{reason}"):
        Decider.load(f"base:{tmp_path}")


def test_the_path_limit_is_the_backbones_context_where_that_is_shorter(tmp_path):
    spec, _ = describe_backbone(str(save_backbone(tmp_path, max_position_embeddings=512)))
    assert (spec.limits.path_tokens, spec.limits.request_tokens) == (512, 65_536)


@pytest.mark.parametrize("name", ["", "./no/such/folder", "not a hub id"])
def test_a_backbone_that_is_not_there_is_a_clear_error(name):
    with pytest.raises(InputError, match="Cannot load the backbone"):
        Decider.load(f"base:{name}")
