"""Backbones that were trained to embed or to rank are read as they were trained, or refused."""

import json

import pytest

from branchwise import Decider, InputError
from branchwise.artifacts.backbones import describe_backbone
from branchwise_pipelines.recipe.model import describe_model
from branchwise_pipelines.recipe.schema import Recipe
from published import save_chat_model
from tiny import save_encoder, sentence_files


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_template(folder, **keys):
    recipe = Recipe(name="a", backbone=str(folder), sources=[{"files": "a.jsonl"}], **keys)
    return describe_model(recipe)[0].template


def test_a_window_that_only_the_tokenizer_gives_is_kept_but_in_a_stored_models_own_encoder(tmp_path):
    folder = save_encoder(tmp_path, "bert", sentence_files() | {"sentence_bert_config.json": {}})
    edit(folder / "tokenizer_config.json", model_max_length=48)
    assert make_template(folder).window == 48
    assert describe_backbone(str(folder), is_bundled=True)[0].template.window == 1024


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("e5-small-v2", "query: "), ("multilingual-e5-base", "query: "), ("phase5-small", ""), ("run-3e5", "")],
)
def test_e5_gets_its_prompt_and_a_recipe_may_give_others(tmp_path, name, prefix):
    folder = save_encoder(tmp_path / name, "bert", sentence_files())
    template = make_template(folder)
    assert (template.state_prefix, template.option_prefix) == (prefix, prefix)
    template = make_template(folder, prefixes={"state": "ask: "})
    assert (template.state_prefix, template.option_prefix) == ("ask: ", "")


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_a_causal_model_that_was_tuned_to_embed_is_refused(hub, tmp_path, kind):
    folder = save_chat_model(tmp_path / "embedder", "qwen3")
    (folder / "modules.json").write_text(json.dumps(sentence_files()["modules.json"]))
    for name in (folder, hub.publish("tiny/embedder", folder)):
        with pytest.raises(InputError, match="tuned to embed"):
            Decider.load(f"{kind}:{name}")


@pytest.mark.parametrize(
    ("labels", "is_refused"),
    [(["LABEL_0"], True), (["contradiction", "ENTAILMENT", "neutral"], True), (["bad", "good"], False)],
)
def test_a_cross_encoder_is_refused_where_it_would_not_read_pairs(tmp_path, labels, is_refused):
    folder = save_encoder(tmp_path, "bert")
    architectures = ["BertForSequenceClassification"]
    edit(folder / "config.json", architectures=architectures, id2label=dict(enumerate(labels)))
    assert make_template(folder, layout="joint").layout == "joint"
    if is_refused:
        with pytest.raises(InputError, match="cross-encoder"):
            make_template(folder, layout="apart")
    else:
        assert make_template(folder).layout == "apart"
        with pytest.raises(InputError, match="needs a reranker"):
            make_template(folder, layout="pair")
