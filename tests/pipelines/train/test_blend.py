"""What the blend learns that the last layer alone cannot. The exact fit runs here, with no Ray Train."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from branchwise.artifacts import weights
from branchwise.artifacts.backbones import describe_backbone, load_network, with_layers
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.contract.records import Record
from branchwise.contract.requests import Request
from branchwise.contract.trained import collect_questions
from branchwise.formats.manifest import Manifest
from branchwise.model.columns import find_columns
from branchwise.model.compute import Compute
from branchwise.model.linear import ReadStates
from branchwise.model.spec import BlendSpec
from branchwise.quality.blending import fit_blend
from branchwise.quality.members import HashedStates, MemberFit, Rows
from branchwise.quality.regression import Folds, QuestionLabels
from branchwise.storage.location import Location
from branchwise_pipelines.recipe.training import Train
from branchwise_pipelines.train.data import records as training_records
from branchwise_pipelines.train.data.records import TrainingRecords
from branchwise_pipelines.train.run_folder import RunFolder
from branchwise_pipelines.train.worker import zero
from branchwise_pipelines.train.worker.fit import HeadFit
from branchwise_pipelines.train.worker.passes import Passes

TOPIC = {"type": "choice", "instructions": "which topic", "criteria": dict.fromkeys(["a", "b", "c"])}
YES = {"type": "noul", "instructions": "is it so"}
LEVEL = {"type": "score", "instructions": "how much", "criteria": ["low", "medium", "high"]}
FILLER = [f"w{number}" for number in range(600)]


@pytest.fixture(scope="module", autouse=True)
def one_worker():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class ListedRecords(TrainingRecords):
    def __init__(self, records):
        self._texts = [record.as_json() for record in records]
        self._recipe = SimpleNamespace(seed=0)

    def _read_texts(self, rows):
        return [self._texts[row] for row in rows]

    def times_drawn(self, step):
        return dict.fromkeys(range(len(self._texts)), 1)

    def place(self, row):
        return f"row {row}"


@pytest.fixture
def train(backbone_of, tmp_path):
    def fit(rows, model=None, tell=lambda notice: None):
        records = [Record(state=state, questions=questions) for state, questions in rows]
        is_new = model is None
        if is_new:
            spec, tokenizer = describe_backbone(str(backbone_of("bert")))
            spec.questions = collect_questions(record.model_dump() for record in records)
            spec.blend = BlendSpec(layers=[0, 1], columns=find_columns([state for state, _ in rows]))
            model = load_network(spec, tokenizer, Compute.for_inference())
        dataset = SimpleNamespace(unlabelled_states=list)
        setup = SimpleNamespace(fetch_dataset=lambda: dataset)
        job = SimpleNamespace(tell=tell, folder=RunFolder(Location.at(tmp_path / "run")), setup=setup)
        passes = Passes(zero.start_engine(model, Train(), is_exact=True), model, 2048)
        model.fit = HeadFit(model, passes, ListedRecords(records), job, blends=True)
        model.fit.take(SimpleNamespace(number=1), None if is_new else set(), [])
        return model

    return fit


@torch.no_grad()
def ask(model, states, question):
    requests = [Request(state=state, questions={"q": question}) for state in states]
    return model(list(map(model.renderer.render, requests))).softmax(1).numpy()


def draw_topics(count, signs, seed=0, length=4):
    rng = random.Random(seed)
    answers = [rng.randrange(3) for _ in range(count)]
    return [
        " ".join([*rng.choices(FILLER, k=length), rng.choice(signs[answer])]) for answer in answers
    ], answers


def label_topics(states, answers):
    return [
        (state, {"q": TOPIC | {"label": "abc"[answer]}})
        for state, answer in zip(states, answers, strict=True)
    ]


EMOJI = ["😀😃", "😡🤬", "😢😭"]


@pytest.mark.parametrize(
    "signs", [EMOJI, [["退款"], ["账单"], ["密码"]], [["возврат"], ["счёт"], ["пароль"]]]
)
def test_it_learns_any_script_and_answers_a_subset_of_the_menu_alike(train, signs):
    model = train(label_topics(*draw_topics(90, signs)))
    states, answers = draw_topics(60, signs, seed=1)
    whole = ask(model, states, TOPIC)
    assert (whole.argmax(1) == answers).mean() > 0.95
    subset = ask(model, states, TOPIC | {"criteria": {"c": None, "a": None}})
    assert subset == pytest.approx(whole[:, [2, 0]] / whole[:, [2, 0]].sum(1, keepdims=True), abs=1e-4)


def test_an_option_with_no_row_is_learned_from_its_name(train):
    question = TOPIC | {"criteria": {"a": None, "b": None, "c": None, "lost_parcel": None}}
    states, answers = draw_topics(30, EMOJI, length=1)
    labels = [{"q": question | {"label": "abc"[answer]}} for answer in answers]
    model = train(list(zip(states, labels, strict=True)))
    assert ask(model, ["my lost parcel", *states], question).argmax(1).tolist() == [3, *answers]
    assert len(list(model.fit.held_out_predictions())) == 30


def test_it_learns_from_soft_targets_and_from_feedback(train):
    states, answers = draw_topics(240, EMOJI)
    rows = []
    for number, (state, answer) in enumerate(zip(states, answers, strict=True)):
        refused = {"action": "abc"[(answer + 1 + number % 2) % 3], "outcome": 0}
        share = [0.9, 0.6, 0.1][answer]
        rows.append(
            (
                state,
                {
                    "q": TOPIC | {"feedback": refused},
                    "y": YES | {"target": {"true": share, "false": 1 - share}},
                },
            )
        )
    model = train(rows)
    states, answers = draw_topics(60, EMOJI, seed=1)
    assert (ask(model, states, TOPIC).argmax(1) == answers).mean() > 0.9
    assert np.abs(ask(model, states, YES)[:, 1] - np.take([0.9, 0.6, 0.1], answers)).mean() < 0.08


def test_one_sentence_decides_however_much_text_is_around_it(train):
    rng = random.Random(0)

    def write(length, is_so):
        words = rng.choices(FILLER, k=length)
        words.insert(rng.randrange(length), "my lawyer will call" if is_so else "w1 w2")
        return " ".join(words)

    model = train([(write(60, row % 2), {"q": YES | {"label": bool(row % 2)}}) for row in range(120)])
    (no, _), (_, yes) = ask(model, [write(4000, False), write(4000, True)], YES)
    assert min(no, yes) > 0.9


def test_numbers_and_categories_are_features_and_not_prose(train):
    rng = random.Random(0)
    states = [{"amount": rng.randrange(1000), "plan": rng.choice(["free", "paid"])} for _ in range(500)]
    answers = np.array([state["amount"] > (700 if state["plan"] == "free" else 200) for state in states])
    model = train([(states[row], {"q": YES | {"label": bool(answers[row])}}) for row in range(400)])
    chances = ask(model, states[400:], YES)
    assert (chances.argmax(1) == answers[400:]).mean() > 0.93
    as_typed = [{"plan": state["plan"].upper(), "amount": str(state["amount"])} for state in states[400:]]
    assert ask(model, as_typed, YES) == pytest.approx(chances, abs=1e-5)


def test_a_noisy_scale_is_fitted_as_a_line_through_its_levels(train):
    rng = random.Random(0)

    def draw():
        signs = rng.choices(["calm", "urgent"], k=4)
        level = min(2, max(0, round(signs.count("urgent") / 2 + rng.gauss(0, 0.5))))
        return " ".join(f"{sign}{place}" for place, sign in enumerate(signs)), {"q": LEVEL | {"label": level}}

    model = train([draw() for _ in range(300)])
    chances = ask(model, [f"{draw()[0]} {word}" for word in FILLER[:100]], LEVEL)
    bends = np.diff(np.log(chances), 2)
    assert bends.max() < 0 and bends.std() < 1e-3
    assert np.ptp(chances[:, 2]) > 0.5


def test_levels_that_have_words_of_their_own_leave_that_line(train):
    signs = [[f"{level}{number}" for number in range(12)] for level in "abc"]
    states, answers = draw_topics(200, signs)
    labels = [{"q": LEVEL | {"label": answer}} for answer in answers]
    model = train(list(zip(states, labels, strict=True)))
    states, answers = draw_topics(100, signs, seed=1)
    assert (ask(model, states, LEVEL).argmax(1) == answers).mean() > 0.9


def test_unlabelled_rows_help_where_labels_are_few():
    generator = torch.Generator().manual_seed(0)
    answers = torch.arange(2000) % 10
    vectors = F.normalize(torch.eye(10, 64)[answers] + 0.3 * torch.randn(2000, 64, generator=generator))
    states = HashedStates(ReadStates(vectors, ["same"] * 2000, [{}] * 2000), 64, 1000)
    right = list(np.eye(10, dtype=np.float32)[answers[:40]])
    folds = Folds(QuestionLabels(list("abcdefghij"), right, {}, [1] * 40, [row // 10 for row in range(40)]))
    fit = MemberFit(Rows(states, np.arange(40), folds.is_training_N), folds, torch.zeros(40, 10), "new")

    def measure(wider):
        change = fit_blend(fit, wider).change
        return (
            ((vectors[1000:] @ change.vectors_DK + change.bias_K).argmax(1) == answers[1000:]).float().mean()
        )

    wider = Rows(states, np.arange(1000), torch.ones(1000, dtype=torch.bool))
    assert measure((wider, torch.zeros(1000, 10))) > measure(None) + 0.08


def test_a_few_dozen_rows_take_the_weight_from_members_that_know_nothing():
    texts, answers = draw_topics(45, EMOJI, length=1)
    noise = F.normalize(torch.randn(45, 2, 16, generator=torch.Generator().manual_seed(0)), dim=2).flatten(1)
    states = HashedStates(ReadStates(noise, texts, [{}] * 45), 16, 1000)
    right = list(np.eye(3, dtype=np.float32)[answers])
    folds = Folds(QuestionLabels(list("abc"), right, {}, [1] * 45, [row % 5 for row in range(45)]))
    fit = MemberFit(Rows(states, np.arange(45), folds.is_training_N), folds, torch.zeros(45, 3), "new")
    weights = fit_blend(fit).weights
    assert weights.get("last layer", 0) + weights.get("layers", 0) < sum(weights.values()) / 10


def test_sixty_rows_find_the_emoji_among_wordings_that_recur(train):
    rng = random.Random(0)
    openings = ["well here is the", "just had a look at the", "so that was the", "something about the"]
    things = ["kettle", "jacket", "invoice", "parcel", "update", "refund", "repair", "lamp"]
    rows = [
        (
            f"{rng.choice(openings)} {rng.choice(things)} {rng.choice(['😡🤬😭👎', '🥰😍🎉👍'][row % 2])}",
            {"q": YES | {"label": bool(row % 2)}},
        )
        for row in range(60)
    ]
    assert np.mean([each.answer == each.gold for each in train(rows).fit.held_out_predictions()]) > 0.88


def test_a_hundred_long_texts_find_several_deciding_words(train):
    rng = random.Random(0)

    def write(row):
        deciding = ["lawyer", "court", "sue"][row % 3] if row % 2 else "w1"
        return " ".join([*rng.choices(FILLER, k=60), deciding, *rng.choices(FILLER, k=5)])

    model = train([(write(row), {"q": YES | {"label": bool(row % 2)}}) for row in range(100)])
    padded = [f"{write(row)} {' '.join(FILLER[:300])}" for row in range(12)]
    assert ask(model, padded, YES).argmax(1).tolist() == [0, 1] * 6


@pytest.mark.parametrize("seed", range(3))
def test_out_of_fold_answers_to_random_labels_do_not_flatter(train, seed):
    states, _ = draw_topics(150, EMOJI, seed)
    fit = train(label_topics(states, draw_topics(150, EMOJI, seed + 10)[1])).fit
    right = [prediction.answer == prediction.gold for prediction in fit.held_out_predictions()]
    assert len(right) == 150
    assert np.mean(right) < 0.43


def test_fitting_one_question_leaves_the_others_as_they_were(train):
    states, answers = draw_topics(90, EMOJI)
    rows = [
        (state, questions | {"y": YES | {"label": "😀" in state}})
        for state, questions in label_topics(states, answers)
    ]
    model = train(rows)
    before = ask(model, states, YES)
    others = [["☀"], ["☂"], ["☃"]]
    train(label_topics(*draw_topics(90, others, seed=2)), model)
    assert ask(model, states, YES) == pytest.approx(before, abs=1e-6)
    for signs in (EMOJI, others):
        states, answers = draw_topics(60, signs, seed=1)
        assert (ask(model, states, TOPIC).argmax(1) == answers).mean() > 0.9


def test_shards_learn_from_every_row_and_a_stopped_fit_goes_on_from_the_last(train, monkeypatch, tmp_path):
    monkeypatch.setattr(training_records, "MAX_SHARD_ROWS", 100)
    signs = [[chr(0x4E00 + 30 * answer + number) for number in range(30)] for answer in range(3)]
    rows = label_topics(*draw_topics(400, signs, length=1))
    notices = []

    def stop_in_the_third(notice):
        notices.append(getattr(notice, "text", ""))
        if notices.count("Fitting 1 question") == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(rows, tell=stop_in_the_third)
    notices.clear()
    resumed = train(rows, tell=stop_in_the_third)
    assert "Going on from the fit of 2 shards" in notices
    Location.at(tmp_path / "run").remove()
    states, answers = draw_topics(200, signs, seed=1, length=1)
    assert ask(resumed, states, TOPIC) == pytest.approx(ask(train(rows), states, TOPIC), abs=1e-6)
    assert (
        ask(resumed, states, TOPIC).argmax(1) == answers
    ).mean() > 0.9  # one shard sees two signs in three


def test_a_group_stays_in_one_shard_unless_it_would_fill_much_of_it(monkeypatch):
    monkeypatch.setattr(training_records, "MAX_SHARD_ROWS", 100)
    groups = [*(f"customer {row % 60}" for row in range(240)), *["region"] * 100, *[None] * 60]
    records = [
        Record(state=f"group {row}", questions={"q": YES | {"label": True}}, group=group)
        for row, group in enumerate(groups)
    ]
    shards = ListedRecords(records).split_shards(range(400))
    assert sorted(row for shard in shards for row in shard) == list(range(400))
    assert list(map(len, shards)) == pytest.approx([100] * 4, abs=3)
    spread = Counter(group for shard in shards for group in {groups[row] for row in shard})
    assert spread == dict.fromkeys(groups, 1) | {"region": 4, None: 4}


def test_a_fit_counts_only_its_own_tokens(train):
    model = train(label_topics(*draw_topics(30, EMOJI)))
    first, second = (model.fit.take(SimpleNamespace(number=1), set(), [])["tokens"] for _ in range(2))
    assert first == second > 0


def test_a_checkpoint_keeps_the_answers_and_none_of_the_text(train, tmp_path):
    states, answers = draw_topics(90, [["zanzibar"], ["quixotic"], ["jukebox"]])
    model = train(label_topics(states, answers))
    weights.save(model, Manifest(name="kept", spec=model.spec, weights="none"), [], tmp_path / "kept")
    loaded = weights.load(Checkpoint(tmp_path / "kept"), Compute.for_inference())
    assert np.array_equal(ask(loaded, states, TOPIC), ask(model, states, TOPIC))
    assert not any(b"zanzibar" in file.read_bytes() for file in (tmp_path / "kept").iterdir())
    loaded.use_spec(with_layers(loaded.spec, 1))
    assert loaded.taps == [0]
    assert (ask(loaded, states, TOPIC).argmax(1) == answers).mean() > 0.6


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([{"tune": "head"}], "head"),
        ([{"tune": "head"}, {"tune": "lora"}], "head lora head"),
        ([{"tune": "full"}, {"tune": "lora", "objective": "feedback"}], "full head lora"),
        ([{"tune": "lora", "objective": "feedback"}], "lora"),
        ([{"tune": "lora", "td_lambda": 0.5}], "lora"),
    ],
)
def test_the_blend_is_fitted_after_the_last_stage_that_learns_the_labels(backbone_of, stages, expected):
    spec, _ = describe_backbone(str(backbone_of("bert")))
    spec.blend = BlendSpec(layers=[0])
    train = Train(stages=stages).with_blend_stage(spec)
    assert " ".join(stage.tune for stage in train.stages) == expected
    assert train.with_blend_stage(spec) == train
