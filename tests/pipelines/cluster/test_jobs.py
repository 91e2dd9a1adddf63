"""What a job takes along, and whether a cluster has room for it. tests/cluster submits real ones."""

import shutil
from pathlib import Path

import pytest
import ray
import yaml
from ray.util import placement_group, remove_placement_group

from branchwise import BranchwiseError, InputError
from branchwise.cluster import resources
from branchwise.cluster.resources import Capacity, NodeGroup
from branchwise.storage.location import Location
from branchwise_pipelines.cluster.bundle import JobBundle
from branchwise_pipelines.doctor.checks import examine
from branchwise_pipelines.ingest.preview import first_records
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.tables.files import list_files
from branchwise_pipelines.train.driver.setup import _compared
from calling import command
from every_stage import write_recipe
from pinning import assert_pinned_json
from tiny import with_config
from toy_task import write_toy_recipe

ROOT = Path(__file__).parents[3]
A_GPU = {"CPU": 1, "GPU": 1}


@pytest.fixture
def bundle(tmp_path, bucket):
    (tmp_path / "job").mkdir()
    return JobBundle(tmp_path / "job", bucket)


@pytest.mark.parametrize("path", sorted(ROOT.glob("pipelines/recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_arrives_as_it_left(path, bundle):
    recipe = load_recipe(path, ["data_root=s3://data"])
    assert _compared(load_recipe(bundle.folder / bundle.recipe(recipe))) == _compared(recipe)


def test_a_job_needs_nothing_of_the_submitters_folder(bundle, backbone, tmp_path):
    (folder := tmp_path / "own" / "data").mkdir(parents=True)
    path = write_toy_recipe(folder, shutil.copytree(backbone, folder / "backbone"), rows=6)
    for name in ("team=a/day [1].csv", "../boxes.csv", "checksums.json/b.csv"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"text,colour,size,round\n{name},red,small,no\n")
    (folder / "rows.py").write_text(
        "def mark(row):\n    return row | {'text': row['text'] + str(row.get('team'))}\n"
    )
    files = f"sources.0.files=['**/*.csv', {folder.parent}/boxes.csv]"
    recipe = load_recipe(path, [files, f"sources.0.function={folder}/rows.py:mark"])
    expected, name = list(first_records(recipe, 20)), bundle.recipe(recipe)
    shutil.rmtree(tmp_path / "own")
    assert list(first_records(load_recipe(bundle.folder / name), 20)) == expected
    assert len(expected) == 9
    assert str(tmp_path) not in (bundle.folder / name).read_text()


def test_a_mended_reward_in_another_job_is_the_same_run(backbone, tmp_path, bucket):
    def arrived(job):
        (tmp_path / job).mkdir()
        return load_recipe(tmp_path / job / JobBundle(tmp_path / job, bucket).recipe(load_recipe(path)))

    path = write_recipe(tmp_path, backbone)
    first = arrived("first")
    (tmp_path / "disturb.py").write_text("def reward(*arguments):\n    return 1\n")
    assert _compared(second := arrived("second")) == _compared(first)
    assert "return 1" in Path(second.train.stages[-1].reward.rpartition(":")[0]).read_text()


@pytest.mark.parametrize("given", ["in/a.csv", "in", "in/*.*", "in/day=2", "in/*/b.csv"])
def test_the_same_rows_are_scored_once_uploaded(bundle, tmp_path, given):
    def found(location):
        return [(Path(file.path).name, file.partitions) for file in list_files(".", location)]

    for name in ("in/a.csv", "in/c.dat", "in/day=2/b.csv"):
        (Location.at(tmp_path) / name).write_bytes(b"text\na\n")
    assert found(bundle.data(str(tmp_path / given))) == found(str(tmp_path / given))


def test_with_no_storage_local_data_is_refused_with_the_mend(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*boxes\.csv.*--storage"):
        JobBundle(tmp_path, None).recipe(load_recipe(write_toy_recipe(tmp_path, "org/model")))


def test_a_cluster_that_has_scaled_to_zero_is_judged_by_what_it_can_launch(monkeypatch):
    monkeypatch.setattr(resources, "LAUNCHER_CONFIG", str(ROOT / "cluster.yaml"))
    live = [NodeGroup({}, 1), NodeGroup({"CPU": 16, "GPU": 1, "serving": 1}, 1)]
    training = Capacity("training", live, resources._launchable())
    assert (training.usual("GPU"), training.count_slots(A_GPU), list(training.placement)) == (
        4,
        16,
        ["training"],
    )
    with pytest.raises(InputError, match=r"17 x 1 CPU and 1 GPU.*room for 16 at its largest"):
        training.require(17, A_GPU, "train.workers")
    assert Capacity("serving", live, resources._launchable()).count_slots({"CPU": 1, "GPU": 0.3}) == 12


def test_node_groups_can_be_declared(monkeypatch):
    groups = {"a": {"resources": {"CPU": 2, "GPU": 8}, "max_workers": 3}}
    monkeypatch.setenv(resources.GROUPS_VARIABLE, yaml.safe_dump(groups))
    assert Capacity("training", [], resources._launchable()).count_slots(A_GPU) == 6
    monkeypatch.setenv(resources.GROUPS_VARIABLE, "{a: 4}")
    with pytest.raises(InputError, match="does not list node groups"):
        resources._launchable()


def test_work_whose_room_stays_taken_ends_with_the_cause(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "a cluster")
    monkeypatch.setattr(resources, "WAIT_MINUTES", 0.05)
    own, everything = Capacity.of_cluster("training"), {"CPU": ray.cluster_resources()["CPU"]}
    own.wait_for_slots(1, {"CPU": 1}, "It")
    hog = placement_group([{"CPU": 1}])
    try:
        assert hog.wait(60)
        with pytest.raises(BranchwiseError, match=r"did not make room for 1 x \d+ CPU in 0.05 minutes"):
            own.wait_for_slots(1, everything, "It")
    finally:
        remove_placement_group(hog)


def test_the_doctor_passes_this_machine(cluster, capsys):
    assert_pinned_json("doctor", command(capsys, "doctor"))


def test_the_doctor_finds_what_a_recipe_lacks(cluster, tmp_path):
    recipe = load_recipe(write_toy_recipe(tmp_path, tmp_path), ["train.workers=999"])
    failed = {own.check: own.detail for own in examine(recipe, False) if not own.passed}
    assert failed.keys() == {"resources", "recipe"}
    assert "Lower it" in failed["resources"]
    assert "Cannot load the backbone" in failed["recipe"]


def test_a_gpus_worker_gets_its_share_of_the_nodes_cores(monkeypatch):
    """Ray gives it that many threads, and an offloaded optimizer runs on them."""
    nodes = [NodeGroup({"CPU": 8}, 1), NodeGroup({"CPU": 48, "GPU": 4}, 1)]
    monkeypatch.setenv("RAY_ADDRESS", "a cluster")
    monkeypatch.setattr(Capacity, "of_cluster", lambda role: Capacity(role, nodes, []))
    workers = Capacity.of_cluster("training").workers(None, must_fit=True)
    assert (workers.count, workers.each) == (4, {"CPU": 12, "GPU": 1})
    nodes.append(NodeGroup({"CPU": 16, "GPU": 2}, 1))
    assert Capacity.of_cluster("training").workers(6, must_fit=True).each == {"CPU": 8, "GPU": 1}


@pytest.mark.slow
def test_the_doctor_tries_each_phase_and_holds_its_memory_against_the_node(cluster, backbone, tmp_path):
    def phases(folder):
        findings = examine(load_recipe(write_toy_recipe(tmp_path, folder)), False)
        return next(finding for finding in findings if finding.check == "phases")

    fitting = phases(backbone)
    assert fitting.passed
    assert all(name in fitting.detail for name in ("tuning (lora)", "evaluation", "checking", "serving"))
    too_large = phases(with_config(backbone, tmp_path / "vast", intermediate_size=10**10))
    assert not too_large.passed
    assert "checking in fp32 needs about" in too_large.detail


def test_a_folder_for_each_class_keeps_its_labels_once_uploaded(bundle, backbone, tmp_path):
    for label in ("sport", "business"):
        (tmp_path / "news" / label).mkdir(parents=True)
        (tmp_path / "news" / label / "1.txt").write_text(f"An article about {label}, in a sentence.\n")
    questions = {"topic": {"type": "choice", "criteria": ["sport", "business"], "label": "label"}}
    source = {"files": "news", "state": "text", "questions": questions}
    path = tmp_path / "news.yaml"
    path.write_text(yaml.safe_dump({"name": "news", "backbone": str(backbone), "sources": [source]}))
    expected = list(first_records(load_recipe(path), 5))
    arrived = load_recipe(bundle.folder / bundle.recipe(load_recipe(path)))
    shutil.rmtree(tmp_path / "news")
    assert len(expected) == 2 and list(first_records(arrived, 5)) == expected
