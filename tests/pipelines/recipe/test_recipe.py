import pytest

from branchwise import InputError
from branchwise_pipelines import demo
from branchwise_pipelines.demo.tickets import TICKETS, phrasings
from branchwise_pipelines.ingest.preview import first_records
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.recipe.load import apply_override, load_recipe

RECIPE = """
name: tickets
sources:
  - files: data.csv
    state: text
    questions:
      q: {type: Choice, label: answer, criteria: [yes, no, 01, 1.10, None, 2024-01-01]}
train:
  lr: 1e-3
  steps: 50
  stages: [{epochs: 2}, {objective: rlcd, lr: 1e-5, steps: 7}]
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=RECIPE):
        (tmp_path / "data.csv").touch()
        (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8")
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_option_names_stay_as_typed(load):
    assert list(load().sources[0].questions["q"].criteria) == [
        "yes",
        "no",
        "01",
        "1.10",
        "None",
        "2024-01-01",
    ]


def test_stages_inherit_everything_but_the_cap(load):
    first, second = load("train.batch_size=4", "train.stages.1.sigma_end=0.2").train.stages
    assert (first.lr, first.batch_size, first.steps, first.epochs) == (1e-3, 4, None, 2)
    assert (second.lr, second.batch_size, second.steps, second.sigma_end) == (1e-5, 4, 7, 0.2)


def test_the_default_stage_can_be_overridden(load):
    assert load("train.stages.0.lr=0.25", text=RECIPE.partition("train:")[0]).train.stages[0].lr == 0.25


def test_a_recipe_saved_on_windows_reads_the_same(load):
    assert load(text="\ufeff" + RECIPE.replace("\n", "\r\n")) == load()


def test_data_root_hangs_on_the_recipe_and_an_override_on_the_working_directory(load, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "data.csv").touch()
    monkeypatch.chdir(elsewhere)
    assert load("data_root=.").data_root == str(elsewhere)
    assert load(text=RECIPE + "data_root: .").data_root == str(tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", r"train: unknown key 'step'\. Did you mean 'steps'"),
        ("bakbone=x", "Did you mean 'backbone'"),
        ("train.steps=0", r"train\.steps: .*greater than or equal to 1"),
        ("train.lr=nan", r"train\.lr"),
        ("train.stages.5.lr=1", "no train.stages.5.lr"),
        ("train.stages=[]", r"train\.stages"),
        ("steps", "KEY=VALUE"),
        ("version=2", "format version 2"),
        ("name=../up", "name"),
        ("splits.test=0.9", "less than 1"),
        ("data_root=nowhere", "no data file .*data_root=FOLDER"),
        ("data_root=s3://key:secret@bucket", "with a password"),
        ("data_root=gopher://127.0.0.1/x", "cannot list"),
        ("sources.0.files={tran: data.csv}", "Did you mean 'train'"),
        ("sources.0.files={}", r"sources\.0: give `files`"),
        ("sources.0.files=[data.csv, b*.csv]", r"no data file at .*b\*\.csv"),
        ("sources.0.state=[a, answer]", "gives it away"),
        ("sources.0.state='{a}: {Answer}'", "gives it away"),
        ("sources.0.questions.q.label=text.label", "gives it away"),
        ("sources.0.state={title}", "template in quotes"),
        ("sources.0.weight=-1", "above 0"),
        ("sources.0.function=parse", "FILE.py:NAME"),
        ("sources.0.where={a: {above: 1}}", "unknown key 'above'"),
        ("sources.0.questions.q.label=null", "say what answers 'q'"),
        ("sources.0.questions.q.bins=[1, 2]", "6 answers need 5 rising edges"),
        ("sources.0.questions.q.positive=a", "type: noul"),
        ("sources.0.questions.q.votes=[a, b]", "each of the 6 answers"),
        ("sources.0.questions.q.criteria_from=a", "not both"),
        ("redact={EMAIL: '('}", "not a regular expression"),
        ("splits.held_out_tasks=ticket", "Did you mean 'tickets'"),
        ("splits.from_time={test: 2025-01-01}", "`time` column"),
        ("splits.from_time={test: 01/02/2025}", "2025-03-31"),
        ("train.augment={none_right: 0.6, none_wrong: 0.6}", "1 or less"),
        ("sources.0.questions.q={type: score, label: answer, criteria: [a, a]}", "each level once"),
        ("sources.0.encoding=klingon", "not a text encoding"),
        ("sources.0.state=Answer", "gives it away"),
        ("sources.0.questions.q.criteria=[a, a]", "once"),
        ("sources.0.questions.q={type: score, label: answer}", "list of its levels"),
        ("sources.0.questions.q={type: noul, label: answer}", "needs instructions"),
    ],
)
def test_a_mistake_names_its_field_and_the_mend(load, override, message):
    with pytest.raises(InputError, match=message):
        list_inputs(load(override))


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not a recipe"), ("name: a\n\tseed: 1", "line 2"), ("name: a\nname: b", "line 2.*twice")],
)
def test_broken_yaml_names_its_line(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text=text)


def test_the_demo_asks_all_three_types_and_holds_out_its_phrasings():
    recipe = demo.prepare()
    assert [stage.objective for stage in recipe.train.stages] == ["cross_entropy", "rlcd"]
    assert {question.type for question in recipe.sources[0].questions.values()} == {"choice", "score", "noul"}
    sentences = [
        sentence
        for split in TICKETS
        for labels in phrasings(split).values()
        for group in labels.values()
        for sentence in group
    ]
    assert len(sentences) == len(set(sentences))
    assert {part.split: len(list(part.rows())) for part in list_inputs(recipe)} == TICKETS
    assert len(first_records(recipe, 10_000)) == sum(TICKETS.values())


def test_a_stages_defaults_follow_what_it_tunes_unless_the_recipe_says_otherwise(load):
    text, stages = RECIPE.partition("train:")[0], "train.stages=[{tune: head}, {}, {tune: Full}]"
    plain = load(stages, text=text).train.stages
    assert [(stage.lr, stage.shuffle_options) for stage in plain] == [
        (5e-4, False),
        (5e-4, True),
        (2e-5, True),
    ]
    told = load(stages, "train.lr=0.1", "train.shuffle_options=true", text=text).train.stages
    assert {(stage.lr, stage.shuffle_options) for stage in told} == {(0.1, True)}


def test_a_reward_and_a_starting_model_hang_on_the_recipe(load, tmp_path):
    text = RECIPE.replace("objective: rlcd", "objective: reward, reward: 'own.py:f'") + "start_from: old\n"
    recipe = load(text=text)
    assert (recipe.train.stages[1].reward, recipe.start_from) == (f"{tmp_path}/own.py:f", f"{tmp_path}/old")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.objective=reward", "needs `reward: FILE.py:NAME`"),
        ("train.reward=own.py:f", "only by a stage with `objective: reward`"),
        ("train.offload=all", "`zero` to be at least 3"),
        ("train.td_lambda=2", "td_lambda"),
        ("replay=0.2", "needs `start_from`"),
        ("start_from=base:x", "Name an untrained one in `backbone`"),
    ],
)
def test_training_keys_that_do_not_go_together_are_refused(load, override, message):
    with pytest.raises(InputError, match=message):
        load(override)


def test_an_override_can_begin_a_mapping_whose_keys_are_numbers():
    apply_override(document := {}, "sources.0.questions.1.label_map.0=world")
    apply_override(document, "sources.0.questions.1.label_map.1=sports")
    assert document == {"sources": [{"questions": {"1": {"label_map": {"0": "world", "1": "sports"}}}}]}
