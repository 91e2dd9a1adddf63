"""`models optimize`, with a clock that makes a candidate's speed follow its depth and precision."""

import shutil
import tarfile
from pathlib import Path

import pytest
from torch.nn.functional import kl_div

from answers import evaluated, save_checkpoint, save_encoder_checkpoint, write_records
from archives import ARCHIVES
from branchwise import Decider
from branchwise.errors import InputError
from branchwise.formats.manifest import Calibration
from branchwise.lifecycle.fit import fit_temperatures
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.lifecycle.promote import Gate
from branchwise.lifecycle.records import load_records, validation_records
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import fetch_model
from branchwise.model import compute
from branchwise.model.compute import has_int8
from branchwise.registry.versions import VALIDATION, Registry
from branchwise_pipelines.optimize import distillation, search, trials
from branchwise_pipelines.optimize.roles import assign_roles
from commands import branchwise
from tiny import random_requests
from toy_task import QUESTIONS, boxes

pytestmark = pytest.mark.skipif(not has_int8(), reason="int8 needs AVX2")


@pytest.fixture(autouse=True)
def speeds(monkeypatch):
    speeds = {"fp32": 1, "int8": 3}

    def records_a_second(engine, records):
        return speeds[engine.compute.precision] / (engine.renderer.spec.layers or 2)

    monkeypatch.setattr(trials, "records_a_second", records_a_second)
    monkeypatch.setattr(search, "suited_precisions", lambda: list(speeds))
    return speeds


def optimize(model, data, max_loss=100, layers=(), steps=0, **options):
    return search.optimize(str(model), data, max_loss, layers, steps, **options)


def tried(result):
    return [(trial.layers, trial.precision, trial.is_recovered) for trial in result.trials]


def states(records):
    return {record.state_hash() for _, record in records}


def test_a_cut_is_recovered_and_registered_as_a_successor_that_passes_the_gate(
    trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(search.Search, "_words", None)
    # Under another name, since other tests count this model's versions.
    folder = Path(trained["checkpoint"])
    model = fetch_model(folder)
    copy = tmp_path / "copy"
    shutil.copytree(folder, copy)
    write_revision(copy, model.manifest.model_copy(update={"name": "faster-boxes"}))
    registry = Registry()
    with registry.run("faster-boxes") as run:
        lines = registry.validation_lines(registry.resolve(trained["model"]))
        parent = registry.register(copy, run, {"test.accuracy": -1.0}, {VALIDATION: lines}).uri

    result = optimize(parent, trained["dataset"], max_loss=3, steps=40)
    assert tried(result) == [(2, "fp32", False), (2, "int8", False), (1, "int8", False), (1, "int8", True)]
    cut, recovered = result.trials[2:]
    assert (result.chosen, recovered.speed_up) == (3, 6)
    assert cut.loss > 3 >= recovered.loss

    child = fetch_model(result.model)
    assert result.model == "models:/faster-boxes/2"
    assert (child.manifest.precision, child.manifest.spec.layers) == ("int8", 1)
    assert child.manifest.lineage.parent == parent
    assert child.manifest.policies == model.manifest.policies
    assert child.engine().compute.is_int8
    stored = registry.resolve(result.model).metrics["test.accuracy"]
    assert stored == result.test["chosen"].accuracy == evaluated(result.model, trained["dataset"])["accuracy"]
    assert states(validation_records(registry, result.model)) == states(validation_records(registry, parent))
    assert Gate(load_policy()).promote(result.model, is_dry_run=True).failed_rules == []


def test_the_command_prints_every_trial_and_a_dry_run_stores_nothing(trained):
    before = len(Registry().versions())
    options = ("--steps", 0, "--max-loss", 100, "--dry-run")
    table = branchwise("models", "optimize", trained["model"], trained["dataset"], *options).stdout
    header, parent, *others = table.split("\n\n")[0].splitlines()
    assert header.split()[:5] == ["layers", "precision", "words", "records/s", "speed"]
    assert (parent.split()[:2], parent.split()[-1]) == (["2", "fp32"], "parent")
    assert ["2", "int8"] in [line.split()[:2] for line in others]
    assert others[-1].startswith("1 ")
    assert len(Registry().versions()) == before


@pytest.fixture
def folder_and_data(shelf, backbone, tmp_path):
    data = write_records(tmp_path / "records.jsonl", shelf.label_records(0, 60))
    return save_checkpoint(tmp_path / "parent", backbone), data


def test_nothing_slower_or_barely_faster_is_chosen(folder_and_data, speeds):
    speeds["int8"] = 1.05
    result = optimize(*folder_and_data, layers=[2])
    assert tried(result) == [(2, "fp32", False), (2, "int8", False)]
    assert (result.chosen, result.model) == (None, result.parent)


def test_a_slow_spell_during_the_parents_timing_makes_nothing_look_faster(
    folder_and_data, speeds, monkeypatch
):
    speeds["int8"] = 0.9
    steady, spell = trials.records_a_second, iter([0.3])
    monkeypatch.setattr(trials, "records_a_second", lambda *given: steady(*given) * next(spell, 1))
    result = optimize(*folder_and_data, layers=[2])
    assert (result.chosen, result.trials[1].speed_up) == (None, pytest.approx(0.9))


def test_a_cut_that_loses_too_much_is_passed_over_and_the_parents_folder_stays(folder_and_data):
    folder, _ = folder_and_data
    before = (folder / "manifest.json").read_bytes()
    result = optimize(*folder_and_data, max_loss=10)
    assert result.trials[2].loss > 10
    assert result.chosen == 1
    stored = fetch_model(result.model).manifest
    assert (stored.precision, stored.calibration.questions) == ("int8", 60)
    assert stored.calibration.temperature < 1
    assert (folder / "manifest.json").read_bytes() == before


def test_a_candidate_that_is_worse_calibrated_is_passed_over(folder_and_data, monkeypatch):
    def calibrate_int8_badly(model, data):
        model = fit_temperatures(model, data)
        flat = Calibration(temperature=20, questions=60)
        return model.with_manifest(calibration=flat) if model.manifest.precision == "int8" else model

    monkeypatch.setattr(trials, "fit_temperatures", calibrate_int8_badly)
    result = optimize(*folder_and_data, layers=[2])
    assert ([trial.is_worse_calibrated for trial in result.trials], result.chosen) == ([False, True], None)


def test_a_machine_that_cannot_run_a_version_says_so_and_can_optimise_it_anew(
    folder_and_data, speeds, monkeypatch
):
    folder, data = folder_and_data
    model = optimize(folder, data, layers=[2]).model
    monkeypatch.setattr(compute, "has_int8", lambda: False)
    with pytest.raises(InputError, match="was optimised for int8, which this machine cannot run"):
        Decider.load(model)
    assert Decider.load(model, precision="fp32").decide(random_requests(0)[0])["answers"]
    del speeds["int8"]
    assert fetch_model(optimize(model, data, layers=[2]).model).manifest.precision == "fp32"


@pytest.mark.parametrize("kind", ["apart", "joint", "base", "qwen3_5_text", "gemma3"])
def test_every_kind_of_model_is_cut_and_recovered(kind, shelf, backbone_of, tmp_path):
    if kind in ("apart", "joint"):
        model = save_encoder_checkpoint(tmp_path / "parent", backbone_of("modernbert"), kind)
    else:
        model = (
            f"base:{backbone_of('llama')}"
            if kind == "base"
            else save_checkpoint(tmp_path / "parent", backbone_of(kind))
        )
    check_distilled(model, shelf, tmp_path)


@pytest.mark.parametrize("kind", ["chat", "any2jev", "kev", "laya", "jev"])
def test_every_published_kind_is_cut_and_recovered(kind, shelf, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / "foreign-1.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    check_distilled(tmp_path / kind, shelf, tmp_path)


def check_distilled(model, shelf, scratch):
    """Distillation must bring the shorter model nearer to its parent's answers."""
    parent = fetch_model(model)
    records = load_records(write_records(scratch / "records.jsonl", shelf.label_records(0, 24)), "test")
    answers = LocalPredictor().predict_alone(parent, records)
    depth = search.choose_depths(parent, ())[-1]

    def distance(folder, *training):
        distillation.drop_layers(parent, depth, folder, *training)
        shorter = fetch_model(folder)
        assert trials.count_layers(shorter) == depth < trials.count_layers(parent)
        pairs = zip(LocalPredictor().predict_alone(shorter, records), answers, strict=True)
        return sum(
            float(kl_div(own.logits.log_softmax(0), theirs.logits.softmax(0), reduction="sum"))
            for own, theirs in pairs
        )

    taught = distillation.Distillation(parent, records, 8)
    assert distance(scratch / "recovered", taught) < distance(scratch / "cut")
    assert fetch_model(scratch / "recovered").trained_states() >= states(records)


def test_more_layers_than_the_model_has_are_refused(folder_and_data):
    with pytest.raises(InputError, match="--layers: The model has 2 layers, so it cannot keep 3"):
        optimize(*folder_and_data, layers=[3])


def test_rows_that_the_model_trained_on_recover_and_never_judge(shelf, tmp_path):
    records = shelf.label_records(0, 100)
    model = fetch_model(shelf.add(records[60:70], trained_on=records[:60]))
    roles = assign_roles(write_records(tmp_path / "all.jsonl", records), model)
    assert states(roles.distillation) == model.trained_states()
    assert (len(roles.held_out), len(roles.calibration)) == (40, 30)
    with pytest.raises(InputError, match="has no held-out records"):
        assign_roles(write_records(tmp_path / "seen.jsonl", records[:60]), model)
    with pytest.raises(InputError, match="has 2 held-out questions, too few"):
        assign_roles(write_records(tmp_path / "few.jsonl", records[:62]), model)
    assert not assign_roles(write_records(tmp_path / "one-seen.jsonl", records[59:]), model).distillation


def test_a_conversations_questions_count_at_every_turn_as_at_the_gate(shelf, tmp_path):
    records = [
        record | {"state": [record["state"], "And then?", "Thanks."], "conversation": True}
        for record in shelf.label_records(0, 10)
    ]
    model = fetch_model(shelf.add())
    assert len(assign_roles(write_records(tmp_path / "ten.jsonl", records), model).held_out) == 10
    with pytest.raises(InputError, match="has 27 held-out questions, too few"):
        assign_roles(write_records(tmp_path / "nine.jsonl", records[:9]), model)


def test_plenty_of_new_rows_are_halved_by_group(shelf, tmp_path):
    records = [each | {"group": str(number // 7)} for number, each in enumerate(shelf.label_records(0, 420))]
    repeat = shelf.label_records(0, 1, "old")
    model = fetch_model(shelf.add(trained_on=repeat))
    roles = assign_roles(write_records(tmp_path / "new.jsonl", records + repeat), model)
    trained, held_out = (
        {record.group for _, record in part} for part in (roles.distillation, roles.held_out)
    )
    assert (len(trained), len(held_out), trained & held_out) == (30, 31, set())


def test_questions_that_the_data_never_asks_keep_their_layers_and_their_temperatures(backbone_of, tmp_path):
    folder = save_encoder_checkpoint(tmp_path / "model", backbone_of("bert"), "apart")
    labelled = {"colour": QUESTIONS["colour"] | {"label": "red"}}
    data = write_records(
        tmp_path / "a.jsonl", [{"state": state, "questions": labelled} for state in boxes(60)]
    )
    result = optimize(folder, data)
    assert tried(result) == [(2, "fp32", False), (2, "int8", False)]
    assert fetch_model(result.model).manifest.calibration == fetch_model(folder).manifest.calibration
    with pytest.raises(InputError, match=f"never asks '{list(QUESTIONS)[1]}'"):
        optimize(folder, data, layers=[1])
