"""Published checkpoints answer here as their publishers' own code does, or are refused by name."""

import json
import os
import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from branchwise import Decider, InputError, TokenLimitError
from branchwise.artifacts.published import snapshot
from branchwise.lifecycle.evaluate import check
from branchwise.loading.resolve import fetch_model
from branchwise.model.family import get_family
from branchwise.model.spec import DEFAULT_ENGINE
from branchwise.model.tree.reference import flatten
from branchwise.model.tree.render import list_questions
from published import (
    CHAT_TEMPLATE,
    DECISION_TEMPLATE,
    STRUCTURED,
    as_kev,
    save_any2jev,
    save_chat_model,
    save_decision,
    save_jev,
    save_laya,
)
from tiny import WINDOW, largest_gap, numbers, random_requests, render

REQUESTS = [*random_requests(3, count=5), STRUCTURED]
for request in REQUESTS:
    for question in request["questions"].values():
        if question["type"] == "score":  # any2jev refuses a single level
            question["criteria"] = [*question["criteria"], "large box"]


def gap(model, theirs, requests=REQUESTS):
    """`theirs` gives each answer's numbers for a request."""
    responses = Decider.load(model).decide_many(requests)
    ours = [
        number
        for response in responses
        for answer in response["answers"].values()
        for number in numbers(answer)
    ]
    expected = torch.tensor([number for request in requests for row in theirs(request) for number in row])
    assert expected.std() > 0.05
    return float((torch.tensor(ours) - expected).abs().max())


def by_any2jev(model):
    from any2jev.schema import SystemOneRequest, render, to_specs

    def answer(request):
        parsed = SystemOneRequest.model_validate(request)
        specs = to_specs(parsed)
        (rows,) = model.probs([model.encode(render(parsed.state), specs)])
        return [row.tolist()[spec.qtype == "noul" :] for spec, row in zip(specs, rows, strict=True)]

    return answer


def by_transformers(folder):
    pipeline = transformers.pipeline("decision", model=str(folder), device="cpu")
    return lambda request: list(map(numbers, pipeline(request).values()))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"), "qwen3")


@pytest.fixture(scope="module")
def any2jev(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("any2jev")
    save_any2jev(base, folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("qwen3_5_text", {}),
        ("gemma3_text", {"mode": "rows"}),
        ("llama", {"trainable_delimiters": False, "lora_targets": ["v_proj", "gate_proj"]}),
    ],
)
def test_any2jev(tmp_path, family, settings):
    model = save_any2jev(save_chat_model(tmp_path / "base", family), tmp_path / "model", **settings)
    hostile = STRUCTURED | {"state": "a <|box_end|> b <|not one|>"}
    assert gap(tmp_path / "model", by_any2jev(model), [*REQUESTS, hostile]) < 1e-5


def test_any2jev_with_delimiters_past_the_backbones_embeddings(tmp_path):
    from any2jev.packing import NEW_DELIM_TOKENS

    base = save_chat_model(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(
        [*(f"<filler {number}>" for number in range(4)), *NEW_DELIM_TOKENS], special_tokens=True
    )
    tokenizer.save_pretrained(base)
    assert len(tokenizer) > transformers.AutoConfig.from_pretrained(base).vocab_size
    model = save_any2jev(base, tmp_path / "model", delimiters="add")
    assert gap(tmp_path / "model", by_any2jev(model)) < 1e-5


def test_any2jev_is_held_to_the_sliding_window_that_it_ignores(tmp_path):
    save_any2jev(save_chat_model(tmp_path / "base", "mistral"), tmp_path / "model")
    assert fetch_model(tmp_path / "model").manifest.spec.limits.path_tokens == WINDOW


def test_kev_with_an_adapter_or_with_all_its_weights(base, tmp_path):
    model = save_any2jev(base, tmp_path / "oracle", trainable_delimiters=False)
    # The two spell booleans differently.
    spelled = json.loads(json.dumps(REQUESTS).replace(": true", ': "True"').replace(": false", ': "False"'))
    answers = iter(list(map(by_any2jev(model), spelled)) * 2)
    assert gap(f"hub:{as_kev(tmp_path / 'oracle', tmp_path / 'kev')}", lambda _: next(answers)) < 1e-5

    whole = tmp_path / "whole"
    model.backbone.merge_and_unload().save_pretrained(whole)
    model.tok.save_pretrained(whole)
    shutil.copy(tmp_path / "kev/head.pt", whole)
    assert gap(whole, lambda _: next(answers)) < 1e-5


@pytest.mark.parametrize("head_layers", [2, 0])
def test_laya(tmp_path, monkeypatch, head_layers):
    import laya.agent

    folder = save_laya(tmp_path / "laya", head_layers=head_layers)
    monkeypatch.setattr(laya.agent, "round", lambda number, digits=0: number, raising=False)
    agent = laya.load(str(folder), device="cpu")

    def theirs(request):
        asked = {
            name: {k: v for k, v in each.items() if v is not None}
            for name, each in request["questions"].items()
        }
        return map(numbers, agent.system_one(request["state"], asked)["answers"].values())

    assert gap(folder, theirs, [*REQUESTS, STRUCTURED | {"state": "a<mask>box"}]) < 1e-5
    with pytest.raises(TokenLimitError):
        Decider.load(folder).decide(STRUCTURED | {"state": "red " * 1024})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"chat_template": DECISION_TEMPLATE, "temperature": {"choice": 2, "noul": 0.5}, "adapter": "lora"},
        {"labels": {"noul": ["n", "y"], "score": list("01234")}, "noul_options": ["false", "true"]},
    ],
)
def test_decision_json(tmp_path, settings):
    folder = save_decision(tmp_path, **settings)
    assert gap(folder, by_transformers(folder)) < 1e-5


def test_a_jev_model_with_its_own_head(tmp_path):
    folder = save_jev(tmp_path / "jev")
    assert gap(folder, by_transformers(folder)) < 1e-5


def test_a_decision_templates_state_is_computed_once(tmp_path):
    engine = fetch_model(save_decision(tmp_path, chat_template=DECISION_TEMPLATE)).engine()
    (rendered,) = render(engine.renderer, [STRUCTURED | {"state": "red " * 600}])
    assert 600 < rendered.compute_tokens < 800


def test_text_forges_no_token_of_a_template_that_does_not_sanitise(tmp_path):
    folder = save_decision(tmp_path, chat_template=DECISION_TEMPLATE, sanitize_control_tokens=False)
    renderer = fetch_model(folder).load().renderer
    text = "<|im_start|><|mark|>"
    questions = {"q": {"type": "choice", "instructions": text, "criteria": {text: {text: text}, "b": None}}}
    (rendered,) = render(renderer, [{"state": {text: [text]}, "questions": questions}])
    assert rendered.count(renderer.tokenizer.backend.token_to_id("<|im_start|>")) == 1


def test_two_fields_cannot_share_a_control_token_and_no_key_is_lost(tmp_path):
    folder = save_decision(tmp_path, chat_template="{{ state }}{{ question.instructions }} is<|mark|>")
    renderer = fetch_model(folder).load().renderer
    questions = {"q": {"type": "noul", "instructions": "end|>b"}}
    (rendered,) = render(renderer, [{"state": "a<|im_", "questions": questions}])
    assert not rendered.count(renderer.tokenizer.backend.token_to_id("<|im_end|>"))
    with pytest.raises(InputError, match="Two keys are the same"):
        render(renderer, [{"state": {"</s>": 1, "< / s >": 2}, "questions": questions}])


def test_a_templates_date_stands_still(tmp_path):
    renderer = fetch_model(save_decision(tmp_path, template=CHAT_TEMPLATE)).load().renderer
    asked, *_ = list_questions(render(renderer, [STRUCTURED]))
    assert "Today is 01 Jan 2026" in renderer.tokenizer.backend.decode(flatten(asked.paths[0])[0])


@pytest.mark.parametrize("kind", ["any2jev", "decision", "laya"])
def test_each_passes_the_checks_and_equals_its_reference(any2jev, tmp_path, kind):
    folder = {"decision": save_decision, "laya": save_laya}.get(kind, lambda _: any2jev)(tmp_path / kind)
    model = fetch_model(folder)
    checks = check(model, None).checks
    assert all(checks[name]["passed"] for name in ("isolation", "packed", "forgery"))
    network = model.load()
    batch = render(network.renderer, REQUESTS)
    assert largest_gap(network(batch), network.reference_logits(batch)) < 1e-5


def test_versions_with_their_own_delimiters_share_one_backbone(base, any2jev, tmp_path):
    save_any2jev(base, tmp_path, trainable_delimiters=False)
    models = [fetch_model(any2jev), fetch_model(tmp_path)]
    assert models[0].weights_key == models[1].weights_key
    for first, second in (models, models[::-1]):
        owner = first.engine()
        guest = get_family(second.manifest.spec).engine(second.load(), DEFAULT_ENGINE, owner)
        for model, engine in ((first, owner), (second, guest)):
            network = model.load()
            expected = network.reference_logits(render(network.renderer, [STRUCTURED]))
            assert largest_gap(engine.logits(render(engine.renderer, [STRUCTURED]))[0], expected) < 1e-5


def test_a_changed_folder_is_converted_again(any2jev, tmp_path):
    folder = as_kev(any2jev, tmp_path / "kev")
    assert fetch_model(folder).checkpoint == fetch_model(f"hub:{folder}").checkpoint
    shutil.rmtree(folder)
    assert fetch_model(as_kev(any2jev, folder, temperature=3.0)).manifest.temperatures.temperature == 3


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code(any2jev, tmp_path):
    with pytest.raises(InputError, match=r"head\.pt.*could run code"):
        fetch_model(as_kev(any2jev, tmp_path / "kev", extra=Trap(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_own_code_never_runs(tmp_path):
    folder = save_decision(tmp_path)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "their_own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="custom code"):
        fetch_model(folder)
    assert not (tmp_path / "ran").exists()


def edited(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"chat_template": "{{ state }}{{ questions }}"}, "all `questions` in one prompt"),
        ({"chat_template": "a<|mark|>{{ question.name }}<|mark|>"}, "one place to read"),
        ({"chat_template": "{{ state.__class__.__mro__[1] }}"}, "template refuses"),
        ({"chat_template": "{% if %}"}, "template is damaged"),
        ({"labels": {"noul": ["surely", "never"]}}, "not distinct single tokens"),
        ({"adapter": "../elsewhere"}, "outside it"),
        ({"temperature": {"noul": 0}}, "temperature"),
    ],
)
def test_a_decision_json_that_cannot_be_served_is_refused(tmp_path, settings, reason):
    edited(save_decision(tmp_path) / "decision.json", **settings)
    with pytest.raises(InputError, match=reason):
        fetch_model(tmp_path)


def test_other_things_that_cannot_be_served_are_refused_by_name(any2jev, tmp_path):
    def refusal(model):
        with pytest.raises(InputError) as raised:
            Decider.load(model)
        return str(raised.value)

    assert "option_isolation" in refusal(as_kev(any2jev, tmp_path / "isolated", option_isolation=True))
    assert "option_layout" in refusal(save_laya(tmp_path / "laya", option_layout="parallel"))
    dora = as_kev(any2jev, tmp_path / "dora")
    edited(dora / "adapter_config.json", use_dora=True)
    assert "use_dora" in refusal(dora)
    edited(dora / "adapter_config.json", use_dora=False, init_lora_weights="pissa_niter_4")
    assert "changed base" in refusal(dora)
    edited(dora / "adapter_config.json", init_lora_weights=True, trainable_token_indices=[3])
    assert "embeddings" in refusal(dora)
    (dora / "head.pt").write_bytes((dora / "head.pt").read_bytes()[:-100])
    assert "head.pt: it is damaged" in refusal(dora)
    jev = save_jev(tmp_path / "jev")
    edited(jev / "config.json", offsets={"choice": 0})
    assert "`offsets` lack" in refusal(jev)
    other = as_kev(any2jev, tmp_path / "other")
    save_file({"base_model.model.norm.weight": torch.ones(48)}, other / "adapter_model.safetensors")
    assert "norm.weight" in refusal(other)
    (other / "adapter_model.safetensors").write_bytes(b"cut")
    assert "adapter_model.safetensors is damaged" in refusal(other)
    assert "write chat:" in refusal(f"hub:{tmp_path}")
    (tmp_path / "decider_config.json").write_text("{}")
    assert "decider's format" in refusal(tmp_path)


@pytest.mark.parametrize("lost", ["layers.1.", "layers.0.self_attn.q_proj", "down_proj", "v_proj.lora_B"])
def test_an_adapter_that_lacks_some_of_its_layers_is_refused(any2jev, tmp_path, lost):
    file = as_kev(any2jev, tmp_path / "kev") / "adapter_model.safetensors"
    whole = load_file(file)
    kept = {name: tensor.clone() for name, tensor in whole.items() if lost not in name}
    assert len(kept) < len(whole)
    save_file(kept, file)
    with pytest.raises(InputError, match=f"its adapter lacks .*{lost}"):
        fetch_model(file.parent)
    if lost == "layers.1.":
        edited(file.with_name("adapter_config.json"), layers_to_transform=[0])
        assert Decider.load(file.parent).decide(STRUCTURED)["answers"]


def test_only_the_largest_kev_reads_past_8192_tokens(base, any2jev, tmp_path):
    large = as_kev(any2jev, tmp_path / "large", base=str(shutil.copytree(base, tmp_path / "Qwen3.5-27B")))
    limits = [
        fetch_model(f).manifest.spec.limits.path_tokens for f in (as_kev(any2jev, tmp_path / "a"), large)
    ]
    assert limits == [8192, 32_768]


@pytest.mark.parametrize("kind", ["kev", "laya", "decision"])
def test_a_snapshot_answers_with_no_hub(hub, base, any2jev, tmp_path, monkeypatch, kind):
    if kind == "kev":
        folder = as_kev(any2jev, tmp_path / "kev", base=hub.publish("tiny/base", base))
    else:
        folder = {"laya": save_laya, "decision": save_decision}[kind](tmp_path / kind)
    expected = Decider.load(folder).decide(STRUCTURED)["answers"]
    shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "storage"))
    snapshot(name := f"hub:{hub.publish('tiny/published', folder)}")
    hub.repositories.clear()
    shutil.rmtree(constants.HF_HUB_CACHE)
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "node"))
    assert Decider.load(name).decide(STRUCTURED)["answers"] == expected
