"""`clean`, on homes that an earlier release wrote. That a run then resumes is in test_old_home.py."""

import shutil
from pathlib import Path

import pytest

from aliases import point
from answers import save_checkpoint
from archives import ARCHIVES, check_answers, unpacked
from branchwise import Decider, InputError
from branchwise.formats.manifest import Escalation, Manifest
from branchwise.loading.resolve import fetch_model
from branchwise.registry.versions import Registry
from branchwise.storage import checksums, marks
from branchwise.storage.location import storage
from branchwise_pipelines.clean.job import clean
from branchwise_pipelines.train.run_folder import RunFolder
from calling import command

ORPHAN = "boxes-0123456789abcdef"


@pytest.fixture
def old(tmp_path):
    """A home with two versions, each stored whole, whose run has no name."""
    with unpacked(ARCHIVES / "version-1.tar.xz", tmp_path) as root:
        shutil.rmtree(root / "home/names")
        shutil.copytree(next(root.glob("home/datasets/*")), root / "home/datasets" / ORPHAN)
        yield root


def count_bytes(folder):
    return sum(
        {file.stat().st_ino: file.stat().st_size for file in folder.rglob("*") if file.is_file()}.values()
    )


def kinds(result):
    return sorted(Path(item["location"]).parent.name for item in result["unneeded"])


def test_it_shows_then_frees_and_every_version_still_loads_rolls_back_and_exports(old, capsys):
    point("models:/boxes/2")
    (old / "home/datasets/mine").mkdir()
    before, size = checksums.hash_folder(old / "home/runs"), count_bytes(old / "home")
    shown = command(capsys, "clean")
    assert (kinds(shown), shown["freed"]) == (["checkpoints", "datasets", "runs"], False)
    assert checksums.hash_folder(old / "home/runs") == before

    assert command(capsys, "clean", "--yes") == shown | {"freed": True}
    assert size - count_bytes(old / "home") == pytest.approx(shown["bytes"], abs=20_000)
    fingerprint = fetch_model("models:/boxes/1").manifest.lineage.dataset
    assert (storage() / "datasets").names() == {f"boxes-{fingerprint}", "mine"}
    assert command(capsys, "models", "rollback", "boxes")["model"] == "models:/boxes/1"
    check_answers("models:/boxes@champion", old)
    for number in (1, 2):
        command(capsys, "models", "export", f"models:/boxes/{number}", old / f"export-{number}")
        assert Decider.load(old / f"export-{number}/checkpoint").decide("a red box")["answers"]
    assert command(capsys, "clean")["unneeded"] == []


@pytest.mark.parametrize("why", ["changed", "mends the registry", "is escalated to", "its run has a name"])
def test_a_checkpoint_that_is_more_than_a_second_copy_stays(old, backbone, capsys, why):
    (checkpoint,) = old.glob("home/checkpoints/*")
    version = Registry().resolve("models:/boxes/1")
    if why == "changed":
        Manifest.read(checkpoint).model_copy(update={"policies": []}).write(checkpoint)
    elif why == "mends the registry":
        (Path(version.source.removeprefix("file://")) / "head.safetensors").unlink()
    elif why == "is escalated to":
        small = save_checkpoint(old / "small", backbone)
        escalation = Escalation(to=str(checkpoint), created=None)
        Manifest.read(small).model_copy(update={"escalation": escalation}).write(small)
        command(capsys, "models", "import", small)
    else:
        (storage() / "names/nightly").write_bytes(version.run_id.encode())
    assert "datasets" in kinds(command(capsys, "clean", "--yes"))
    assert Decider.load(checkpoint).decide("a red box")["answers"]


def test_a_deleted_versions_files_go(old, capsys):
    folder = fetch_model("models:/boxes/2").checkpoint.folder
    stored = Path(Registry().resolve("models:/boxes/2").source.removeprefix("file://"))
    Registry().client.delete_model_version("boxes", "2")
    size = count_bytes(old / "home")
    freed = command(capsys, "clean", "--yes")["bytes"]
    assert size - count_bytes(old / "home") == pytest.approx(freed, abs=20_000)
    assert not folder.exists() and not stored.exists()
    check_answers("models:/boxes/1", old)


def test_what_came_into_use_while_it_asked_stays(old):
    def start_a_run(found):
        (storage() / "runs/new/setup.json").write_bytes(f'{{"dataset": "{ORPHAN}"}}'.encode())
        return any(ORPHAN in item.location for item in found.unneeded)

    assert clean((), start_a_run).freed and (old / "home/datasets" / ORPHAN).is_dir()


def test_with_the_wrong_registry_the_storage_is_left_alone(old, capsys, monkeypatch):
    (storage() / "reports/boxes-1.html").write_bytes(b"")
    command(capsys, "clean", "--yes")
    monkeypatch.setenv("BRANCHWISE_HOME", str(old / "another home"))
    assert command(capsys, "clean")["unneeded"] == []


def test_an_unfinished_run_goes_only_if_it_is_abandoned_and_not_going(tmp_path, capsys):
    with unpacked(ARCHIVES / "unfinished-run-1.tar.xz", tmp_path) as root:
        run_id = RunFolder.read_id("stopped")
        result = command(capsys, "clean", "--yes")
        assert (result["unneeded"], len(result["unfinished"])) == ([], 1)
        assert "--resume can go on with it" in result["unfinished"][0]["reason"]
        with pytest.raises(InputError, match=f"Did you mean '{run_id}'"):
            command(capsys, "clean", "--abandon", run_id[:-1])
        with RunFolder.find(run_id).locked(), pytest.raises(InputError, match="still going"):
            command(capsys, "clean", "--yes", "--abandon", run_id)
        assert kinds(command(capsys, "clean", "--yes", "--abandon", run_id)) == ["datasets", "runs"]
        assert not [*root.glob("home/runs/*"), *root.glob("home/names/*"), *root.glob("home/datasets/*")]


def test_it_frees_an_object_store(old, bucket, capsys, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(bucket))
    for folder in (*old.glob("home/datasets/*"), *old.glob("home/checkpoints/*"), *old.glob("home/runs/*")):
        with (bucket / folder.parent.name / folder.name).written() as scratch:
            shutil.copytree(folder, scratch, dirs_exist_ok=True)
    for name in (bucket / "datasets").names():
        marks.add(name, marks.registry_mark(), marks.INGESTED)
    before = bucket.size() - (bucket / "marks").size()
    result = command(capsys, "clean", "--yes")
    assert (
        len(result["unneeded"]) == 3 and before - bucket.size() + (bucket / "marks").size() == result["bytes"]
    )
    assert len((bucket / "datasets").names()) == 1
