"""`clean` beside other processes, and beside other registries that share its storage."""

import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import pytest
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from answers import save_checkpoint
from archives import ARCHIVES, check_answers, unpacked
from branchwise import InputError
from branchwise.formats.manifest import Escalation, Manifest
from branchwise.loading.resolve import fetch_model
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise.storage import lock, marks
from branchwise.storage.location import Location, storage
from branchwise_pipelines.clean import job
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.train.driver.setup import open_run
from branchwise_pipelines.train.run_folder import RunFolder
from published import save_chat_model


@pytest.fixture
def old(tmp_path):
    with unpacked(ARCHIVES / "version-1.tar.xz", tmp_path) as root:
        shutil.rmtree(root / "home/names")
        yield root


@pytest.fixture
def use(old, monkeypatch):
    """Moves the storage out of the home. It switches to a home, which is empty if it is new."""
    (old / "shared").mkdir()
    for name in ("datasets", "checkpoints", "runs"):
        (old / "home" / name).rename(old / "shared" / name)
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(old / "shared"))

    def switch(name):
        _artifact_repos_cache.clear()
        monkeypatch.setenv("BRANCHWISE_HOME", str(old / name))

    yield switch
    monkeypatch.undo()


def freed(*abandoned):
    return {Location(item.location).name for item in job.clean(abandoned, lambda found: True).unneeded}


def ingested(number, model="boxes"):
    name = f"{model}-{number:016x}"
    (storage() / "datasets" / name / "dataset.json").write_bytes(b"{}")
    marks.add(name, marks.registry_mark(), marks.INGESTED)
    return name


def register(folder, backbone, **changes):
    manifest = Manifest.read(save_checkpoint(folder, backbone, "boxes"))
    manifest.lineage.dataset = changes.pop("dataset", "-").rpartition("-")[2] or None
    manifest.model_copy(update=changes).write(folder)
    return import_version(Registry(), folder)


@contextmanager
def process_that(code):
    """Runs the code and then stands still, until it is killed."""
    imports = "from branchwise.storage import marks; from branchwise.storage.location import Location"
    command = [sys.executable, "-c", f"{imports}\n{code}\nprint(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def test_a_data_set_stays_from_its_ingest_until_its_run_names_it(cluster, old, monkeypatch):
    def clean_in_the_gap(recipe, setup):
        assert Path(setup.dataset).name not in freed()

    monkeypatch.setattr("branchwise_pipelines.train.driver.setup._check_held_out", clean_in_the_gap)
    recipe = load_recipe(old / "recipe.yaml", ["splits.test=0.3", "train.workers=1"])
    with open_run(recipe, None, None, will_evaluate=True) as (folder, _, _):
        dataset = Path(folder.setup().dataset)
        assert not freed() and (dataset / "dataset.json").is_file()
    assert freed(folder.run_id) == {folder.run_id, dataset.name}
    assert not {folder.run_id, dataset.name} & marks.read_all().keys()


def test_a_lease_keeps_its_models_data_sets_until_its_process_is_killed(old):
    leased, other = ingested(1), ingested(2, "crates")
    with process_that("lease = marks.leased('boxes'); lease.__enter__()"):
        assert {leased, other} & freed() == {other}
    assert freed() == {leased}


@pytest.mark.parametrize("is_a_store", [False, True])
def test_an_ingest_and_a_second_clean_wait_for_a_clean(old, request, monkeypatch, is_a_store):
    if is_a_store:
        monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
        monkeypatch.setattr(lock, "BEATS_MISSED", 100)
        os.environ["BRANCHWISE_STORAGE"] = str(request.getfixturevalue("bucket"))  # `old` restores it
    name = ingested(1)

    def ingest():
        with marks.leased("crates"):
            return True

    with ThreadPoolExecutor(2) as threads:
        with lock.hold_in_turn(marks.cleaning_lock(), "busy"):
            waiting = [threads.submit(ingest), threads.submit(freed)]
            assert not wait(waiting, 0.7).done
        assert waiting[0].result() and name in waiting[1].result()


def test_what_another_process_reads_stays_until_it_ends(old):
    (checkpoint,) = old.glob("home/checkpoints/*")
    Registry().client.delete_registered_model_tag("boxes", "branchwise.trial.champion")
    folders = [
        checkpoint,
        fetch_model("models:/boxes/2").checkpoint.folder,
        old / "home/datasets" / ingested(1),
    ]
    (run_folder,) = old.glob("home/runs/*")
    with (
        process_that(f"[Location(folder).download() for folder in {list(map(str, folders))}]"),
        RunFolder.find(run_folder.name).locked(),
    ):
        assert not freed()
    assert freed() == {folder.name for folder in (*folders, run_folder)}
    check_answers("models:/boxes/1", old)


def test_another_home_keeps_its_data_though_its_model_has_the_same_name(old, use, backbone):
    (unmarked,), (checkpoint,), (run_id,) = (
        (storage() / kind).names() for kind in ("datasets", "checkpoints", "runs")
    )
    first_only, both = ingested(1), ingested(2)
    use("second")
    trained_on, _ = ingested(3), ingested(2)
    larger = Escalation(to=str(storage() / "checkpoints" / checkpoint), created=None)
    register(old / "model", backbone, dataset=trained_on, escalation=larger)
    with pytest.raises(InputError, match="another registry's"):
        freed(run_id)
    assert not freed()
    use("home")
    assert freed() == {first_only, both, run_id}
    use("second")
    assert not freed()  # not even now that no run names the first home's data set, which has had no marks
    assert (storage() / "datasets").names() == {unmarked, trained_on}
    Registry().client.delete_model_version("boxes", "1")
    assert trained_on in freed()
    use("home")
    assert freed() == {checkpoint}


def test_a_renamed_home_is_the_same_registry_and_a_copy_is_another(old, use, backbone):
    freed()
    unused = ingested(1)
    (old / "home").rename(old / "renamed")
    shutil.copytree(old / "renamed", old / "copy")
    use("renamed")
    trained_on = ingested(2)
    register(old / "model", backbone, dataset=trained_on)
    use("copy")
    assert not {unused, trained_on} & freed()
    use("renamed")
    assert {unused, trained_on} & freed() == {unused}


def test_stored_marks_and_leases_are_read(old, monkeypatch):
    with tarfile.open(ARCHIVES / "marks-1.tar.xz") as archive:
        archive.extractall(old, filter="data")
    own, anothers, unmarked = (f"boxes-{number:016x}" for number in (1, 2, 3))
    for name in (own, anothers, unmarked):
        (old / "home/datasets" / name).mkdir()
    assert {own, anothers, unmarked} & freed() == {own}
    monkeypatch.setattr(marks, "is_abandoned", lambda name, since: False)
    assert marks.read_leases() == [("other", "")]


def test_conversions_go_but_for_the_latest_of_a_model_that_a_version_needs(old, backbone):
    named, other = save_chat_model(old / "big-chat"), save_chat_model(old / "other")
    latest, unused = (fetch_model(f"chat:{folder}").checkpoint.folder for folder in (named, other))
    earlier = shutil.copytree(latest, latest.with_name("converted-0123456789abcdef"))
    os.utime(earlier, (0, 0))
    register(old / "model", backbone, escalation=Escalation(to=f"chat:{named}", created=None))
    assert {name for name in freed() if name.startswith("converted-")} == {earlier.name, unused.name}
    assert [path for path in old.glob("home/downloads/converted-*") if path.is_dir()] == [latest]
    assert fetch_model(f"chat:{other}").checkpoint.check_files()
