import random

import numpy as np
import pytest
import torch

from branchwise import Request
from branchwise.contract.records import Record
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import fetch_model
from branchwise.model.compute import Compute
from branchwise.model.scores import Scores
from branchwise.model.tree.engine import engine as engine_module
from branchwise.model.tree.engine.cache import PrefixCache
from branchwise.model.tree.engine.engine import TreeEngine
from branchwise.model.tree.pack import lay_out
from branchwise.model.tree.reference import flatten
from branchwise.quality.checks import mechanism, robustness
from branchwise.quality.checks.mechanism import SECRETS
from branchwise.quality.checks.suite import run_checks
from tiny import WORDS, largest_gap, random_model, random_requests, render


@pytest.fixture
def engine(backbone):
    return TreeEngine(random_model(backbone))


def failed(engine):
    checks = run_checks(engine, [Request.model_validate(request) for request in random_requests(0)])
    return {name for name in ("isolation", "packed", "forgery") if not checks[name]["passed"]}


def test_a_sound_model_passes_and_its_order_matters_only_raw(engine):
    assert failed(engine) == set()
    checks = run_checks(engine)
    assert checks["option_order"]["flip_rate"] == 0 < checks["option_order"]["raw_flip_rate"]
    assert checks["irrelevant_option"]["mean"] > 0
    assert checks["isolation"]["in_the_state"] != pytest.approx(checks["isolation"]["nowhere"], abs=1e-4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda pack: {"end_query_S": torch.full_like(pack.end_query_S, len(pack.tokens_T))},
        lambda pack: {"positions_S": torch.arange(len(pack.positions_S))},
    ],
    ids=["a leaking mask", "unrestarted positions"],
)
def test_a_broken_tree_fails_isolation_and_packing(engine, monkeypatch, damage):
    def broken(segments):
        pack, past = lay_out(segments)
        return pack._replace(**damage(pack)), past

    monkeypatch.setattr(engine_module, "lay_out", broken)
    assert failed(engine) == {"isolation", "packed"}


def test_a_forgeable_delimiter_fails_forgery(engine):
    engine.renderer.tokenizer.backend.encode_special_tokens = False
    assert failed(engine) == {"forgery"}


def test_leaves_feel_no_irrelevant_option(backbone):
    assert run_checks(TreeEngine(random_model(backbone, choice="leaf")))["irrelevant_option"]["p90"] < 1e-4


def test_needle_recall_shows_where_a_reader_stops_reading(engine, monkeypatch):
    def reads_the_last_700_tokens(question):
        tokens = flatten(question.paths[0])[0][-700:]
        text = engine.renderer.tokenizer.backend.decode(tokens)
        door = text.rpartition("for the ")[2].split()[0]
        return [float(f"{door} door is {secret}" in text) for secret in SECRETS]

    engine.renderer.spec.schema_first_from = None

    def logits(asked):
        rows = [list(map(reads_the_last_700_tokens, request.questions)) for request in asked]
        return Scores(np.ravel(rows), [request.outcome_counts for request in asked])

    monkeypatch.setattr(engine, "logits", logits)
    cells = robustness.needle(engine, [200, 2000, 40_000], 8)["cells"]
    assert [(c["tokens"], c["depth"]) for c in cells if c["recall"] < 1] == [
        (2000, d) for d in (0, 0.25, 0.5)
    ]
    assert len(cells) == 10


@pytest.mark.parametrize("readout", ["pointer", "leaf"])
@pytest.mark.parametrize("seed", range(3))
def test_the_callers_order_changes_nothing_and_is_kept(backbone, readout, seed):
    engine, rng = TreeEngine(random_model(backbone, choice=readout)), random.Random(seed)
    names = rng.sample(WORDS, 3 + 2 * seed)
    shuffled = rng.sample(names, len(names))
    first, second = render(
        engine.renderer,
        [
            {"state": "red", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(own)}}}
            for own in (names, shuffled)
        ],
    )
    assert second.parts.keys() <= first.parts.keys()
    ((listed,), (moved,)) = engine.logits([first, second])
    assert largest_gap([moved], [listed[[names.index(name) for name in shuffled]]]) < 1e-6
    in_order = {
        "state": "red",
        "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(sorted(names))}},
    }
    ((plain,),) = engine.logits(render(engine.renderer.as_listed, [in_order]))
    assert largest_gap([listed], [plain[[sorted(names).index(name) for name in names]]]) < 1e-5


@pytest.mark.parametrize("words", [5, 5000])
def test_the_checks_engine_has_room_for_their_inputs_and_little_more(backbone, monkeypatch, words):
    model, pools = fetch_model(f"base:{backbone}"), []
    create = PrefixCache.__init__
    monkeypatch.setattr(PrefixCache, "__init__", lambda *given: pools.append(given[4:6]) or create(*given))
    question = {"type": "choice", "criteria": dict.fromkeys(WORDS), "label": "red"}
    record = Record.model_validate({"state": " red" * words, "questions": {"q": question}})
    checks = LocalPredictor().checks(model, [("a file", record)])
    ((budget_bytes, working_tokens),) = pools
    assert budget_bytes <= 256 * 2**20
    assert working_tokens < max(words, 2048) + 3000
    assert checks["packed"]["passed"]
    assert checks["irrelevant_option"]["questions"] == 1
    assert checks["needle"]["cells"][-1]["tokens"] == 2048
    assert model.manifest.spec.limits.path_tokens == 32_768


def check_isolation(engine, monkeypatch, beside_siblings, alone, device="cpu"):
    answers = iter([beside_siblings, alone, alone])

    def afresh(engine, rendered):
        return [torch.tensor(next(answers), dtype=torch.float64)] * len(rendered[0].questions)

    monkeypatch.setattr(mechanism, "_afresh", afresh)
    monkeypatch.setattr(engine, "compute", Compute(torch.device(device), torch.float32))
    return mechanism.isolation(engine)


@pytest.mark.parametrize(
    ("device", "gap", "passes"), [("cpu", 3e-5, False), ("cuda", 3e-5, True), ("cuda", 3e-4, False)]
)
def test_a_gpu_may_round_further_apart_than_a_cpu(engine, monkeypatch, device, gap, passes):
    assert check_isolation(engine, monkeypatch, [0, 4 * gap], [0, 0], device)["passed"] == passes


def test_a_leak_that_saturated_probabilities_hide_fails_isolation(engine, monkeypatch):
    result = check_isolation(engine, monkeypatch, [0, 25], [0, 20])
    assert result["gap"] < 1e-8 and (result["passed"], result["logit_gap"]) == (False, 5)
    assert result["log_odds"] == {"in_a_sibling": 25, "nowhere": 20, "in_the_state": 20}


def test_a_subset_of_the_menu_moves_a_pointer_and_no_leaf(backbone):
    pointer = run_checks(TreeEngine(random_model(backbone)))["menu_subset"]
    leaves = run_checks(TreeEngine(random_model(backbone, choice="leaf")))["menu_subset"]
    assert pointer["subsets"] == pointer["questions"] == 20 and pointer["flip_rate"] > 0
    assert leaves["flip_rate"] == 0 and leaves["shift"] < 1e-4 < pointer["shift"]
