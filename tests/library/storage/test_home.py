"""A home survives interruption, a race, a move and a copy, and names what is damaged in it."""

import json
import os
import shutil
import stat
import subprocess
import sys

import pytest
import torch
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from sqlalchemy import event

from answers import save_checkpoint
from branchwise import BranchwiseError, Decider, InputError
from branchwise.loading.resolve import fetch_model
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise.storage.checksums import hash_folder
from branchwise.storage.home import sweep_home
from branchwise.storage.location import Location
from branchwise.storage.scratch import scratch_folder
from branchwise_pipelines.train.run_folder import check_state
from calling import REQUEST, wait_for

LIST = [sys.executable, "-m", "branchwise_cli", "models", "list"]


@pytest.fixture(scope="module")
def checkpoints(backbone, tmp_path_factory):
    return [save_checkpoint(tmp_path_factory.mktemp("model"), backbone, seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def first_home(checkpoints, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRANCHWISE_HOME", str(folder := tmp_path_factory.mktemp("first home")))
        import_version(Registry(), checkpoints[0])
    return folder


@pytest.fixture
def copy(first_home, tmp_path, monkeypatch):
    _artifact_repos_cache.clear()  # a process has one home, and MLflow remembers where a run's files are
    monkeypatch.setenv("BRANCHWISE_HOME", str(folder := shutil.copytree(first_home, tmp_path / "a copy")))
    return folder


def test_a_killed_first_command_and_then_two_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path))
    with subprocess.Popen(LIST) as first:
        wait_for(lambda: any(file.stat().st_size > 50_000 for file in tmp_path.rglob("mlflow.db")))
        first.kill()
    racing = [subprocess.Popen(LIST) for _ in range(2)]
    assert [process.wait() for process in racing] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {"mlflow.db", "mlflow.lock"}


def test_a_copy_leaves_the_original_alone_and_can_be_moved(first_home, copy, checkpoints, monkeypatch):
    before = hash_folder(first_home)
    assert import_version(Registry(), checkpoints[1]).version == 2
    assert hash_folder(first_home) == before
    monkeypatch.setenv("BRANCHWISE_HOME", str(moved := copy.rename(copy.with_name("moved%20here?"))))
    for version in Registry().versions():
        assert version.source.startswith(moved.as_uri())
        assert Decider.load(version.uri).decide(REQUEST)["answers"]
    assert not copy.exists()


@pytest.mark.parametrize("kept_bytes", [0, 100, 60_000])
def test_a_damaged_registry_is_named_with_its_mend(copy, kept_bytes):
    os.truncate(copy / "mlflow.db", kept_bytes)
    with pytest.raises(BranchwiseError, match=r"a copy/mlflow\.db cannot be used.*Restore it"):
        Registry().versions()


def test_a_registry_that_cannot_be_written_is_named_with_its_mend(copy, checkpoints):
    registry = Registry()
    engine = registry.client._tracking_client.store.engine
    engine.dispose()
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA query_only = ON"))
    with pytest.raises(BranchwiseError, match=r"mlflow\.db cannot be used.*readonly.*may write there"):
        import_version(registry, checkpoints[1])


@pytest.mark.parametrize("note", ["as written", "none", "of sizes and times"])
def test_a_damaged_download_is_fetched_again(copy, note):
    whole = hash_folder(folder := fetch_model("models:/tiny/1").checkpoint.folder)
    (folder / "head.safetensors").unlink()
    (folder / "head.safetensors").write_bytes(b"cut")
    if note == "none":
        next(copy.glob("downloads/*.files")).unlink()
    elif note == "of sizes and times":
        stamps = {"head.safetensors": [3, int((folder / "head.safetensors").stat().st_mtime)]}
        next(copy.glob("downloads/*.files")).write_text(json.dumps(stamps))
    assert hash_folder(fetch_model("models:/tiny/1").checkpoint.folder) == whole


def test_a_folder_that_was_imported_may_be_changed(copy, checkpoints, tmp_path):
    version = import_version(Registry(), shutil.copytree(checkpoints[1], tmp_path / "mine"))
    os.truncate(tmp_path / "mine/head.safetensors", 100)
    assert Decider.load(version.uri).decide(REQUEST)["answers"]


def test_importing_a_version_again_mends_it(copy, checkpoints):
    (head := next(copy.glob("artifacts/**/head.safetensors"))).chmod(0o644)
    os.truncate(head, 100)
    with pytest.raises(InputError, match=r"head\.safetensors has changed.*models import"):
        fetch_model("models:/tiny/1")
    assert fetch_model(import_version(Registry(), checkpoints[0]).uri).name == "tiny/1"


@pytest.mark.parametrize("name", ["head.safetensors", "tokenizer.json", "adapter/adapter_model.safetensors"])
def test_a_cut_checkpoint_is_not_registered(copy, checkpoints, tmp_path, name):
    os.truncate(shutil.copytree(checkpoints[1], tmp_path / "cut") / name, 100)
    with pytest.raises(InputError, match=f"damaged .{name}"):
        import_version(Registry(), tmp_path / "cut")


@pytest.mark.parametrize(
    ("variable", "uri", "message"),
    [
        *(
            ("MLFLOW_TRACKING_URI", uri, "Databricks and Unity Catalog are not supported")
            for uri in ("databricks", "databricks://profile", "databricks-uc", "databricks-uc://profile")
        ),
        ("MLFLOW_REGISTRY_URI", "databricks-uc", "MLFLOW_REGISTRY_URI names a separate registry"),
        ("MLFLOW_REGISTRY_URI", "sqlite:///another.db", "MLFLOW_REGISTRY_URI names a separate registry"),
    ],
)
def test_a_registry_that_would_not_be_used_as_asked_is_refused(monkeypatch, variable, uri, message):
    monkeypatch.setattr("branchwise.registry.versions.MlflowClient", None)  # before any client is made
    monkeypatch.setenv(variable, uri)
    with pytest.raises(InputError, match=message):
        Registry()


def test_a_registry_uri_may_repeat_the_tracking_uri(copy, monkeypatch):
    for variable in ("MLFLOW_REGISTRY_URI", "MLFLOW_TRACKING_URI"):
        monkeypatch.setenv(variable, f"sqlite:///{copy / 'mlflow.db'}")
        assert len(Registry().versions()) == 1


def test_a_cut_training_state_is_named(tmp_path):
    (file := tmp_path / "0/states.pt").parent.mkdir()
    torch.save({"weights": torch.ones(1000)}, file)
    check_state(Location.at(tmp_path))
    os.truncate(file, 2000)
    with pytest.raises(BranchwiseError, match=f"{file} is damaged"):
        check_state(Location.at(tmp_path))


def test_a_killed_process_s_scratch_goes_and_a_live_one_s_stays(copy):
    code = (
        "import os, sys, pathlib, branchwise.storage.scratch as s\n"
        "with s.staged(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    with scratch_folder(copy / "datasets") as live:
        assert subprocess.run([sys.executable, "-c", code, copy / "datasets/odd"]).returncode == -9
        assert len(list(live.parent.iterdir())) == 2
        sweep_home()
        assert list(live.parent.iterdir()) == [live]


def test_a_checkpoints_files_all_follow_the_umask(backbone, tmp_path):
    before = os.umask(0o027)
    try:
        save_checkpoint(tmp_path, backbone)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {0o640}
