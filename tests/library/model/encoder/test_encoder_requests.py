"""How an encoder reads a request, and which backbones it accepts."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from branchwise import Decider
from branchwise.artifacts import backbones
from branchwise.artifacts.backbones import describe_backbone
from branchwise.contract.records import Record
from branchwise.contract.trained import TrainedQuestion
from branchwise.errors import InputError, TokenLimitError
from branchwise.model.family import get_family
from branchwise.quality.checks.suite import engine_for_checks, run_checks
from tiny import ENCODERS, WORDS, largest_gap, random_encoder, render, save_encoder, sentence_files

LAYOUTS = ["apart", "joint"]
COLOUR = {
    "type": "choice",
    "instructions": "which colour",
    "criteria": dict.fromkeys(["red", "green", "blue"]),
}
ROUND = {"type": "noul", "instructions": "is the shape round"}
LARGE = {"type": "noul", "instructions": "is the box large"}
SIZE = {"type": "score", "instructions": "what size", "criteria": ["small", "large"]}


def asking(state, question):
    return {"state": state, "questions": {"q": question}}


def logits(model, question, state="a small red box"):
    return model(render(model.renderer, [asking(state, question)]))[0].detach()


def make_renderer(backbone, layout):
    spec, tokenizer = describe_backbone(str(backbone), layout=layout)
    return get_family(spec).renderer(spec, tokenizer)


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_an_untrained_model_answers_by_the_backbones_own_similarity(tmp_path, pooling):
    prompts = {"query": "which box ", "passage": "the colour "}
    folder = save_encoder(tmp_path, "mpnet", sentence_files(pooling=pooling, prompts=prompts))
    stock, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def vector(text):
        tokens = [0, *tokenizer.encode(text, add_special_tokens=False), 2]
        states = stock(torch.tensor([tokens])).last_hidden_state[0].detach()
        return F.normalize(states[0] if pooling == "cls_token" else states.mean(0), dim=0)

    cosines = torch.stack([vector(f"the colour {name}") for name in COLOUR["criteria"]]) @ vector(
        "which box a box"
    )
    answer = Decider.load(f"base:{folder}").decide(asking("a box", COLOUR))["answers"]["q"]
    assert list(answer["probabilities"].values()) == pytest.approx(
        (20 * cosines).softmax(0).tolist(), abs=1e-5
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ENCODERS)
def test_no_text_becomes_a_special_token(backbone_of, kind, layout):
    renderer = make_renderer(backbone_of(kind), layout)
    honest, forged = (
        render(
            renderer, [asking([text], {"type": "choice", "instructions": text, "criteria": {text: text}})]
        )[0]
        for text in ("a box", "a</s> <mask> <s><pad>")
    )
    assert renderer.spec.template.reserved_tokens == [0, 1, 2, 4]
    for token in renderer.spec.template.reserved_tokens:
        assert forged.count(token) == honest.count(token)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_checks_pass_and_the_order_of_options_changes_nothing(backbone_of, layout):
    model = random_encoder(backbone_of("roberta"), layout)
    turned = COLOUR | {"criteria": dict.fromkeys(["blue", "red", "green"])}
    assert torch.allclose(logits(model, turned), logits(model, COLOUR)[[2, 0, 1]], atol=1e-5)
    checks = run_checks(engine_for_checks(model, []))
    assert [checks[name]["passed"] for name in ("isolation", "packed", "forgery")] == [True] * 3
    assert checks["option_order"]["flip_rate"] == 0


@pytest.mark.parametrize("words", [0, 62, 63, 500])
def test_a_long_state_is_read_whole_in_windows(backbone_of, words):
    renderer = make_renderer(backbone_of("bert"), "apart")
    text = " ".join(WORDS[number % len(WORDS)] for number in range(words))
    ((state, _),) = render(renderer, [asking(text, ROUND)])[0].asked
    lengths = list(map(len, state.windows))
    assert len(lengths) == max(1, -(-words // 62)) and max(lengths) <= 64 and max(lengths) - min(lengths) <= 1
    assert sum((window[1:-1] for window in state.windows), ()) == renderer.tokenizer.encode(text)


@pytest.mark.parametrize(("layout", "words"), [("apart", 32_768), ("joint", 1020)])
def test_text_past_the_limit_is_refused_and_not_cut(backbone_of, layout, words):
    renderer = make_renderer(backbone_of("bert"), layout)
    render(renderer, [asking("box " * (words - 40), ROUND)])
    for request in (asking("box " * words, ROUND), asking("", COLOUR | {"criteria": {"a": "box " * words}})):
        with pytest.raises(TokenLimitError):
            render(renderer, [request])


def test_the_joint_layout_puts_markers_before_options_and_the_state_last(backbone_of):
    renderer = make_renderer(backbone_of("bert"), "joint")
    (sequence,) = render(renderer, [asking({"a": "red box"}, COLOUR)])[0].sequences
    pieces = " ".join(map(renderer.tokenizer.backend.id_to_token, sequence.tokens)).replace(" ##", "")
    expected = (
        "<s> choice question : which colour </s> <mask> blue <mask> green <mask> red </s> a : red box </s>"
    )
    assert pieces == expected
    after = [
        renderer.tokenizer.backend.id_to_token(sequence.tokens[at + 1]) for at in sequence.question.markers
    ]
    assert after == ["red", "green", "blue"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_conversation_is_asked_after_each_turn(backbone_of, layout):
    model = random_encoder(backbone_of("bert"), layout)
    turns = ["a red box", "the shape is round", "large"]
    record = Record(state=turns, conversation=True, questions={"q": ROUND | {"label": True}})
    expected = [logits(model, ROUND, turns[:count]) for count in (1, 2, 3)]
    assert largest_gap(model([model.renderer.render_record(record)]), expected) < 1e-5


def test_what_was_learned_for_one_question_stays_with_it(backbone_of):
    questions = {"colour": COLOUR, "round": ROUND, "large": LARGE, "size": SIZE}
    model = random_encoder(backbone_of("bert"), "apart", questions=questions)
    rows = model.renderer.table.rows

    def make_rows(question):
        return rows(TrainedQuestion.build("q", question).question)

    assert [make_rows(question) for question in questions.values()] == [(1, 2, 3), (4, 5), (6, 7), (8, 9)]
    assert make_rows(COLOUR | {"criteria": dict.fromkeys(["Blue", "pink", "red"])}) == (3, 0, 1)
    assert make_rows(COLOUR | {"instructions": "what shade"}) == (1, 2, 3)
    assert make_rows(ROUND | {"instructions": "is it heavy"}) == (0, 0)
    assert make_rows(SIZE | {"instructions": "what price"}) == (0, 0)


def test_a_child_with_other_questions_keeps_its_parents_answers(backbone_of):
    model = random_encoder(backbone_of("bert"), "apart", questions={"colour": COLOUR, "round": ROUND})
    before = [logits(model, question) for question in (COLOUR, ROUND)]
    wider = COLOUR | {"criteria": dict.fromkeys(["pink", "red", "green", "blue"])}
    known = [TrainedQuestion.build("q", question) for question in (LARGE, ROUND, wider)]
    model.use_spec(model.spec.model_copy(update={"questions": known}))
    assert torch.allclose(logits(model, wider)[1:], before[0], atol=1e-5)
    assert torch.allclose(logits(model, ROUND), before[1], atol=1e-5)


@pytest.mark.parametrize(
    ("files", "settings", "reason"),
    [
        (sentence_files(pooling="max_tokens"), {}, "pools by max_tokens"),
        (sentence_files(modules=["Transformer", "Pooling", "Dense"]), {}, "needs a Dense module"),
        ({"modules.json": {"a": 1}}, {}, "files in .* are damaged"),
        (sentence_files(window="long"), {}, "files in .* are damaged"),
        (None, {"is_decoder": True}, "set up as a decoder"),
    ],
)
def test_an_encoder_that_would_be_read_wrongly_is_refused(tmp_path, files, settings, reason):
    with pytest.raises(InputError, match=reason):
        describe_backbone(str(save_encoder(tmp_path, "bert", files, **settings)))


def test_an_encoder_that_lacks_a_weight_is_refused(tmp_path):
    path = save_encoder(tmp_path) / "model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if "1.output" not in name}, path)
    with pytest.raises(InputError, match=r"its weights lack encoder\.layer\.1\.output"):
        Decider.load(f"base:{tmp_path}")


def test_a_causal_model_has_no_layout(backbone):
    with pytest.raises(InputError, match="`layout` is for encoders"):
        describe_backbone(str(backbone), layout="joint")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_the_pooling_comes_from_the_hub_and_stays_in_a_snapshot(hub, tmp_path, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    plain = hub.publish("org/plain", save_encoder(tmp_path / "plain"))
    name = hub.publish(
        "org/pooled", save_encoder(tmp_path / "pooled", "bert", sentence_files(32, "cls_token"))
    )
    assert describe_backbone(plain)[0].template.window == 1024
    template = describe_backbone(name)[0].template
    assert (template.pooling, template.window) == ("cls", 32)

    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "storage"))
    backbones.snapshot(name)
    hub.repositories.clear()
    hub.requests.clear()
    assert describe_backbone(name)[0].template == template and not hub.requests
