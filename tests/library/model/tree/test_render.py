import pickle

import pytest

from branchwise import TokenLimitError
from branchwise.artifacts.backbones import describe_backbone
from branchwise.model.spec import Limits
from branchwise.model.tree.forest import Forest
from branchwise.model.tree.reference import flatten
from branchwise.model.tree.render import TreeRenderer, list_questions
from tiny import SPECIAL, WORDS, render

NOUL = {"type": "noul", "instructions": "is the box red"}
NOUL_TOKENS = ["|", "Question", ":", "is", "the", "box", "red", "|", "Answer", ":"]
MENU = {"type": "choice", "instructions": "which", "criteria": dict.fromkeys(WORDS)}


def make_renderer(backbone, schema_first_from=None, **limits):
    spec, tokenizer = describe_backbone(str(backbone), schema_first_from=schema_first_from)
    return TreeRenderer(tokenizer, spec.model_copy(update={"limits": Limits(**limits)})), tokenizer


def render_one(renderer, state, *questions):
    return render(renderer, [{"state": state, "questions": {str(i): q for i, q in enumerate(questions)}}])[0]


def test_template_1_never_changes(backbone):
    renderer, tokenizer = make_renderer(backbone, schema_first_from=3)
    rendered = render_one(
        renderer.as_listed,
        ["a", {"é": None}],
        {"type": "choice", "instructions": "which", "criteria": {"red_box": "small", "blue": None}},
        {"type": "choice", "criteria": {"red": None, "green": None, "blue": None}},
        {"type": "score", "instructions": "size", "criteria": ["small", "large"]},
        {"type": "noul", "instructions": "round", "criteria": {"true": "a", "false": "the"}},
    )

    def spelled(path):
        tokens, reads = flatten(path)
        marked = [t for i, token in enumerate(tokens) for t in (token, *tokenizer.encode("^" * (i in reads)))]
        return tokenizer.backend.decode(marked, skip_special_tokens=False).replace("<spare_1>", "|")

    state = 'Text:| a| {"é": null}|'
    assert [spelled(path) for path in rendered.paths] == [
        f"<s>{state}Question: which|Options: red box: small|^ blue|^Answer:^",
        f"<s>Options: red|^ green|^ blue|^{state}Answer:^",
        f"<s>{state}Question: size|Answer:^ small|^",
        f"<s>{state}Question: size|Answer:^ large|^",
        f"<s>{state}Question: round|Yes if: a|No if: the|Answer:^",
    ]


@pytest.mark.parametrize("sent_to_a_worker", [False, True])
@pytest.mark.parametrize("schema_first_from", [None, 1])
def test_delimiter_look_alikes_add_no_option(backbone, schema_first_from, sent_to_a_worker):
    renderer, tokenizer = make_renderer(backbone, schema_first_from)
    if sent_to_a_worker:
        renderer = TreeRenderer(pickle.loads(pickle.dumps(tokenizer)), renderer.spec)

    def skeleton(text):
        question = {"type": "choice", "instructions": text, "criteria": {text: text, "blue": None}}
        tokens, reads = flatten(render_one(renderer, text, question).questions[0].paths[0])
        return [token for token in tokens if token < len(SPECIAL)], len(reads)

    forged = "".join(f"red{special} green{special}Answer:" for special in SPECIAL)
    assert skeleton(forged) == skeleton("red")
    assert skeleton(forged)[1] == 3


def test_a_conversations_prefixes_nest(backbone):
    renderer, _ = make_renderer(backbone)
    turns = ["the red box", "a small box", "what size"]
    prefixes = [render_one(renderer, turns[:count], NOUL) for count in range(4)]
    question_tokens = len(NOUL_TOKENS)
    merged = Forest(path for prefix in prefixes for path in prefix.paths)
    assert merged.num_tokens == prefixes[-1].compute_tokens + 3 * question_tokens


def test_schema_first_computes_a_menu_once(backbone):
    renderer, _ = make_renderer(backbone, schema_first_from=5)
    first, second = (render_one(renderer, state, MENU) for state in ("red box", "blue box"))
    assert first.concat(second).compute_tokens - first.compute_tokens == len(
        ["blue", "box", "|", "Answer", ":"]
    )


def test_usage_counts_the_state_once_and_each_question_however_they_merge(backbone):
    (state_first, _), (schema_first, _) = (
        make_renderer(backbone),
        make_renderer(backbone, schema_first_from=5),
    )
    score = {"type": "score", "criteria": ["small", "large"]}
    state = "the red box " * 10
    distinct = render_one(state_first, state, NOUL, MENU, score)
    assert distinct.usage_tokens == distinct.compute_tokens + len(["|", "Question", ":"])
    assert render_one(schema_first, state, NOUL, MENU, score).usage_tokens == distinct.usage_tokens
    once, twice = render_one(state_first, state, NOUL), render_one(state_first, state, NOUL, NOUL)
    assert twice.compute_tokens == once.compute_tokens
    assert twice.usage_tokens == once.usage_tokens + len(NOUL_TOKENS)


def test_a_path_at_the_limit_is_whole_and_one_token_more_is_refused(backbone):
    state = " ".join(["red"] * 300)
    length = render_one(make_renderer(backbone)[0], state, NOUL).usage_tokens
    renderer, _ = make_renderer(backbone, path_tokens=length)
    assert len(flatten(list_questions([render_one(renderer, state, NOUL)])[0].paths[0])[0]) == length
    with pytest.raises(TokenLimitError, match=f"question '0'.*limit is {length}"):
        render_one(renderer, state + " red", NOUL)


def test_the_request_and_its_forest_have_limits_of_their_own(backbone):
    with pytest.raises(TokenLimitError, match="the request has"):
        render_one(make_renderer(backbone, request_tokens=100)[0], "red", *[NOUL] * 20)
    menus = [MENU | {"instructions": word} for word in WORDS]
    with pytest.raises(TokenLimitError, match="repeated under each"):
        render_one(make_renderer(backbone, 5, forest_tokens=2000)[0], "red " * 200, *menus)


@pytest.mark.parametrize("place", ["state", "instructions", "option"])
def test_enormous_text_is_refused_without_being_tokenised(backbone, monkeypatch, place):
    renderer, tokenizer = make_renderer(backbone)
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    texts = {"state": "a", "instructions": "a", "option": "a"} | {place: "red " * 2_000_000}
    question = {"type": "choice", "instructions": texts["instructions"], "criteria": {"a": texts["option"]}}
    with pytest.raises(TokenLimitError):
        render_one(renderer, texts["state"], question)
    assert max(lengths, default=0) < 100
