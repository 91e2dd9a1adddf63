"""Probes on a chat model's layers: every route equals the reference, and only their questions change."""

import numpy as np
import pytest
import torch

from branchwise.contract.requests import Request
from branchwise.contract.trained import TrainedQuestion
from branchwise.decision.questions import KnownQuestions
from branchwise.loading.resolve import fetch_model
from branchwise.model.family import get_family
from branchwise.model.spec import EngineSettings, Probe
from branchwise.model.tree.engine import layers
from branchwise.quality.probing import continue_probe, fit_probe
from branchwise.quality.regression import Folds, QuestionLabels
from published import save_chat_model
from tiny import gradients, largest_gap, render
from toy_task import QUESTIONS

COLOUR, SIZE, ROUND = (QUESTIONS[name] for name in ("colour", "size", "round"))
STATES = ["the large blue round", "a small red box " * 30]
MIXES = [{"a": COLOUR}, {"a": COLOUR, "b": SIZE}, {"a": SIZE}, {"a": ROUND, "b": COLOUR}]
REQUESTS = [{"state": state, "questions": questions} for state in STATES for questions in MIXES]


def make_probed(folder, size_weight=0.0):
    network = fetch_model(f"chat:{folder}").load()
    known = [TrainedQuestion.build(name, QUESTIONS[name]) for name in ("colour", "size")]
    network.use_spec(network.spec.model_copy(update={"questions": known + network.spec.questions}))
    torch.manual_seed(0)
    width = network.backbone.config.hidden_size + 1
    network.use_probes(
        [
            Probe(asked=known[0], layer=1, own_weight=0),
            Probe(asked=known[1], layer=3, own_weight=size_weight),
        ],
        [0.3 * torch.randn(len(each.question.outcomes), width) for each in known],
    )
    return network


def test_a_question_that_only_looks_like_a_probed_one_gets_no_warning(folder):
    manifest = fetch_model(f"chat:{folder}").manifest.model_copy(update={"spec": make_probed(folder).spec})
    request = Request.model_validate(
        {"state": "", "questions": {"q": COLOUR | {"instructions": "and the lid"}}}
    )
    assert KnownQuestions(manifest).standing(request.questions["q"]).warnings == []


def start(network, **settings):
    return get_family(network.spec).engine(network, EngineSettings(**settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), num_hidden_layers=4)


@pytest.mark.parametrize("size_weight", [0, 0.7])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_training_and_the_engine_equal_the_reference(tmp_path, family, size_weight):
    kinds = {"layer_types": ["linear_attention", "full_attention"] * 2} if "qwen" in family else {}
    folder = save_chat_model(tmp_path, family, num_hidden_layers=4, **kinds)
    network = make_probed(folder, size_weight)
    network.add_lora(4, 8)
    batch = render(network.renderer, REQUESTS)
    packed, reference = network(batch), network.reference_logits(batch)
    assert largest_gap(packed, reference) < 1e-5
    torch.testing.assert_close(gradients(network, packed), gradients(network, reference), atol=1e-4, rtol=0)
    for pack_tokens in (64, 2048):
        engine = start(make_probed(folder, size_weight), pack_tokens=pack_tokens)
        engine.cache.pool[:, :-1] = torch.nan  # what a shallow pass leaves unwritten must never be read
        for some in (batch[:1], batch, batch):
            found = [row for rows in engine.logits(some) for row in rows]
            assert largest_gap(found, reference[: len(found)]) < 1e-5


@pytest.mark.parametrize(("questions", "depth"), list(zip(MIXES, [1, 3, 3, 4], strict=True)))
def test_a_pass_stops_at_the_deepest_layer_that_it_needs(folder, monkeypatch, questions, depth):
    engine = start(make_probed(folder))
    used = set()
    project = layers.AttentionLayer.project
    monkeypatch.setattr(
        layers.AttentionLayer, "project", lambda self, *rest: used.add(self) or project(self, *rest)
    )
    engine.logits(render(engine.renderer, [{"state": "a box", "questions": questions}]))
    assert len(used) == depth


def test_a_probe_answers_its_question_under_any_order_or_part_of_its_menu_and_no_other(folder):
    names = list(COLOUR["criteria"])
    fewer = COLOUR | {"criteria": {name: COLOUR["criteria"][name] for name in names[:0:-1]}}
    wider = COLOUR | {"criteria": COLOUR["criteria"] | {"mauve": None}}
    questions = {"whole": COLOUR, "fewer": fewer, "wider": wider, "other": ROUND}
    probed, plain = (
        engine.logits(render(engine.renderer, [{"state": STATES[0], "questions": questions}]))[0]
        for engine in (start(make_probed(folder)), fetch_model(f"chat:{folder}").engine())
    )
    assert probed[0] != pytest.approx(plain[0], abs=0.01)
    assert probed[1] == pytest.approx(probed[0][:0:-1], abs=1e-5)
    assert np.concatenate(probed[2:]) == pytest.approx(np.concatenate(plain[2:]), abs=1e-5)


def make_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    right = np.eye(3, dtype=np.float32)[rng.integers(3, size=count)]
    labels = QuestionLabels(list("abc"), list(right), {}, [1.0] * count, [row % 5 for row in range(count)])

    def noisy(signal, width):
        values = rng.normal(size=(count, width)).astype(np.float32)
        values[:, :3] += signal * right
        return torch.from_numpy(values)

    return Folds(labels), noisy, torch.from_numpy(right.argmax(1))


@pytest.mark.parametrize("seed", range(3))
def test_the_folds_pick_the_layer_that_knows_and_then_need_no_later_one(seed):
    folds, noisy, gold = make_rows(200, seed)
    layer, fit = fit_probe({2: noisy(0, 32), 3: noisy(4, 32), 4: noisy(1, 32)}, noisy(0, 3), folds, False)
    assert (layer, fit.change.scale) == (3, 0)
    assert (fit.held_out_logits.argmax(1) == gold).float().mean() > 0.95


@pytest.mark.parametrize("count", [20, 200])
def test_states_that_say_nothing_leave_the_models_own_answers(count):
    folds, noisy, _ = make_rows(count)
    own = noisy(3, 3)
    _, fit = fit_probe({2: noisy(0, 64), 3: noisy(0, 64)}, own, folds, False)
    assert fit.change.scale > 0
    assert (fit.held_out_logits.argmax(1) == own.argmax(1)).float().mean() >= 0.9
    assert continue_probe(noisy(0, 64), own, folds, False).change.scale == 1
