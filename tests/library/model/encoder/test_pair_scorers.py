"""A reranker or an entailment model gives the scores that transformers does, by every route."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from branchwise import Decider, InputError
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import has_int8
from branchwise.model.encoder.attention import DensePack, SequencePack, find_types
from branchwise.model.family import get_family
from branchwise.model.spec import EngineSettings
from tiny import ENCODERS, gradients, largest_gap, random_encoder, random_requests, render, save_pair_scorer

NLI = ("neutral", "ENTAILMENT", "contradiction")
QUERY = "which box is red"
PASSAGES = ["the small red box", "a_b is blue", "green and round and large of a shape"]


def stock_logits(folder, firsts, seconds):
    inputs = AutoTokenizer.from_pretrained(folder)(firsts, seconds, padding=True, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder).eval()(**inputs).logits.numpy()


def our_logits(folder, state, questions, precision="fp32"):
    engine = fetch_model(f"base:{folder}").engine(EngineSettings(precision=precision))
    (logits,) = engine.logits(
        render(engine.renderer, [{"state": state, "questions": dict(enumerate_ids(questions))}])
    )
    return list(logits)


def enumerate_ids(questions):
    return ((f"q{number}", question) for number, question in enumerate(questions))


def choice(criteria):
    return {"type": "choice", "instructions": "which is best", "criteria": criteria}


@pytest.mark.parametrize(
    ("kind", "settings"), [*((kind, {}) for kind in ENCODERS), ("modernbert", {"classifier_pooling": "mean"})]
)
def test_a_reranker_gives_its_own_scores(tmp_path, kind, settings):
    folder = save_pair_scorer(tmp_path, kind, **settings)
    expected = stock_logits(folder, [QUERY] * 3, PASSAGES)[:, 0]
    assert np.ptp(expected) > 0.01
    by_id = {f"p{9 - number}": passage for number, passage in enumerate(PASSAGES)}
    for logits in our_logits(folder, QUERY, [choice(by_id), choice(dict.fromkeys(PASSAGES))]):
        assert logits == pytest.approx(expected, abs=1e-4)
    (relevance,) = our_logits(folder, PASSAGES[0], [{"type": "noul", "instructions": QUERY}])
    assert relevance == pytest.approx([0, expected[0]], abs=1e-4)


@pytest.mark.parametrize(("labels", "no"), [(NLI, 2), (("not_entailment", "entailment"), 0)])
def test_an_entailment_model_weighs_a_claim_against_its_contradiction(tmp_path, labels, no):
    folder = save_pair_scorer(tmp_path, "roberta", labels)
    claims = ["the box is red", "This example is red.", "This example is large box.", "size small"]
    expected = stock_logits(folder, [PASSAGES[0]] * 4, claims)
    questions = [
        {"type": "noul", "instructions": claims[0]},
        choice({"red": None, "large_box": None}),
        {"type": "score", "instructions": "size", "criteria": ["small", "large"]},
    ]
    claim, names, levels = our_logits(folder, PASSAGES[0], questions)
    assert claim == pytest.approx(expected[0, [no, 1]], abs=1e-4)
    assert [*names, levels[0]] == pytest.approx(expected[1:, 1], abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "mpnet", "modernbert"])
def test_training_and_the_engine_equal_the_stock_backbone(tmp_path, kind):
    model = random_encoder(save_pair_scorer(tmp_path, kind, NLI), "pair")
    requests = [request | {"state": str(request["state"])[:60]} for request in random_requests(len(kind))]
    batch = render(model.renderer, requests)
    expected = model.reference_logits(batch)
    logits = model(batch)
    assert largest_gap(logits, expected) < 1e-5
    assert torch.allclose(gradients(model, logits), gradients(model, expected), atol=1e-4)
    engine = get_family(model.spec).engine(model, EngineSettings(pack_tokens=300))
    for _ in ("cold", "cached"):
        assert largest_gap([row for rows in engine.logits(batch) for row in rows], expected) < 1e-5


@pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")
def test_int8_reads_the_second_texts_token_type(tmp_path):
    folder = save_pair_scorer(tmp_path, initializer_range=0.1)
    exact, rounded = (
        our_logits(folder, QUERY, [choice(dict.fromkeys(PASSAGES))], precision)[0]
        for precision in ("fp32", "int8")
    )
    model = fetch_model(f"base:{folder}")
    model.manifest.spec.template.pair.has_second_type = False
    engine = model.engine()
    request = {"state": QUERY, "questions": {"q": choice(dict.fromkeys(PASSAGES))}}
    ((untyped,),) = engine.logits(render(engine.renderer, [request]))
    assert 0 < np.abs(rounded - exact).max() < np.abs(untyped - exact).max() / 5


def test_token_types_start_again_in_each_sequence_of_a_padded_pass():
    pack = SequencePack([(0, 2, 7, 2), (0, 7, 2, 2, 7, 2)], torch.device("cpu"))
    expected = [0, 0, 1, 1, 0, 0, 0, 1, 1, 1]
    assert find_types(pack, 2).tolist() == expected
    assert find_types(DensePack(pack.padded()), 2).tolist() == [*expected, *[0] * 54]


def test_every_option_counts_towards_the_limits_and_no_pair_is_cut(tmp_path):
    decider = Decider.load(f"base:{save_pair_scorer(tmp_path)}")

    def ask(state, options):
        return decider.decide({"state": state, "questions": {"q": choice(dict.fromkeys(options))}})

    assert ask("red box", ["a box", "the blue box"])["usage"]["input_tokens"] == 2 + (2 + 3) + (3 + 3)
    with pytest.raises(InputError, match="the limit is 1,024"):
        ask("red " * 600, ["a box", "blue " * 600])
    with pytest.raises(InputError, match="the limit is 65,536"):
        ask("red", [f"{number} " + "blue " * 600 for number in range(200)])


def test_a_pair_scorer_without_its_heads_weights_is_refused(tmp_path):
    folder = save_pair_scorer(tmp_path)
    config = (folder / "config.json").read_text()
    AutoModelForSequenceClassification.from_pretrained(folder).base_model.save_pretrained(folder)
    (folder / "config.json").write_text(config)
    with pytest.raises(InputError, match="its weights lack classifier"):
        Decider.load(f"base:{folder}")
