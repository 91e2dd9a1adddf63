import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from answers import save_checkpoint
from branchwise import Decider, InputError
from branchwise.lifecycle import calibrate
from branchwise.loading.resolve import fetch_model
from branchwise.storage import lock
from branchwise.storage.home import downloaded
from branchwise.storage.location import Location, StorageError, storage
from pinning import assert_pinned_json
from tiny import save_backbone
from toy_task import QUESTIONS

FILES = {"a.json": b"{}", "deep/100% ünï?x=1 #.gz": b"not compressed", "empty": b""}
REQUEST = {"state": "a red box", "questions": QUESTIONS}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "home"))


@pytest.fixture(params=["path", "file", "s3"])
def place(request, tmp_path, bucket):
    return {"path": Location.at(tmp_path), "file": Location.at(tmp_path.as_uri()), "s3": bucket}[
        request.param
    ] / "a b"


def write(place, files=FILES):
    with place.written() as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def read(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_comes_back_as_it_was_written_and_replaced(place):
    assert not place.is_whole()
    write(place)
    assert place.is_whole()
    assert read(place.download()) == FILES
    assert (place / "a.json").download().read_bytes() == b"{}"
    assert (place / "deep").parent == place
    write(place, {"a.json": b"[]"})
    assert read(place.download()) == {"a.json": b"[]"}
    place.remove()
    assert not place.exists()


@pytest.mark.parametrize(
    ("harm", "fault"),
    [(Location.remove, "is missing"), (lambda file: file.write_bytes(b"{ }"), "has changed")],
)
def test_a_damaged_folder_is_refused_and_not_kept(bucket, harm, fault):
    write(bucket / "folder")
    harm(bucket / "folder/a.json")
    with pytest.raises(InputError, match=f"is damaged: a.json {fault}"):
        (bucket / "folder").download()
    assert (bucket / "folder").is_whole() == (fault == "has changed")
    write(bucket / "folder")
    assert read((bucket / "folder").download()) == FILES


def test_checksums_cannot_name_a_file_outside_the_folder(bucket):
    (bucket / "folder/checksums.json").write_bytes(json.dumps({"../../escape": "0"}).encode())
    with pytest.raises(InputError, match="does not list this folder's files"):
        (bucket / "folder").download()


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(StorageError, match=r"Cannot write s3://missing.*bucket exists"):
        Location(str(bucket).replace(bucket.name, "missing")).check_is_writable()


@pytest.mark.parametrize(
    "uri",
    ["s3://key:a/hunter2@bucket/a", "abfs://c@a.dfs.example/x?sv=1&sig=hunter2", "s3://b?secret_key=hunter2"],
)
def test_a_secret_in_a_uri_is_refused_and_not_repeated(uri):
    with pytest.raises(InputError, match="Put that in the environment") as refusal:
        Location.at(uri)
    assert "hunter2" not in str(refusal.value)


def test_processes_that_want_one_download_make_it_once(tmp_path):
    script = (
        "import sys, time; from branchwise.storage.home import downloaded\n"
        "def fetch(folder): print('fetched'); time.sleep(1); (folder / 'file').touch()\n"
        "assert (downloaded('key', fetch) / 'file').exists()"
    )
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda _: subprocess.check_output([sys.executable, "-c", script]), range(3))
    assert b"".join(outputs).split() == [b"fetched"]
    assert (downloaded("key", pytest.fail) / "file").exists()


def test_a_run_in_a_store_has_one_driver_and_outlives_a_killed_one(bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    with lock.hold_lock(bucket / "lock", "busy"), pytest.raises(InputError, match="busy"):
        lock.hold_lock(bucket / "lock", "busy").__enter__()
    (bucket / "lock").write_bytes(b"the last beat of a killed driver")
    with lock.hold_lock(bucket / "lock", "busy"):
        assert b"killed" not in (bucket / "lock").read_bytes()
    assert not (bucket / "lock").exists()


def test_of_two_drivers_that_both_took_the_lock_one_gives_way_and_leaves_it(bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    with lock.hold_lock(bucket / "lock", "busy") as check:
        time.sleep(0.5)
        check()
        with pytest.raises(InputError, match="busy"):
            for _ in range(600):
                (bucket / "lock").write_bytes(b"another driver")
                time.sleep(0.05)
                check()
    assert (bucket / "lock").read_bytes() == b"another driver"


def test_a_checkpoint_in_a_store_answers_and_is_never_changed_in_place(bucket, backbone, tmp_path):
    folder = save_checkpoint(tmp_path / "model", backbone, name="../../outside")
    write(stored := bucket / "model", read(folder))
    assert Decider.load(str(stored)).decide(REQUEST) == Decider.load(folder).decide(REQUEST)
    question = QUESTIONS["round"]
    lines = (
        json.dumps({"state": f"{n}", "questions": {"q": question | {"label": n % 3 == 0}}}) for n in range(30)
    )
    (data := bucket / "records.jsonl").write_bytes("\n".join(lines).encode())
    result = calibrate.calibrate(str(stored), str(data)).dump()
    assert fetch_model(result["model"]).manifest.temperatures.temperature == result["temperature"]
    assert read(stored.download()) == read(folder)
    assert Location.at(result["model"]).parent == storage() / "checkpoints"


def test_a_snapshot_serves_a_machine_that_has_no_hub(bucket, tmp_path):
    """Sharded, and pinned by a tag."""
    cached = tmp_path / "hub" / "models--tiny--llama"
    folder = save_backbone(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "v1").write_text("a" * 40)
    names = load_file((folder / "model.safetensors").rename(folder / "one.safetensors"))
    index = {"metadata": {}, "weight_map": dict.fromkeys(names, "one.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def run(cache, *arguments, **options):
        env = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(cache),
            "BRANCHWISE_STORAGE": str(bucket),
        }
        return json.loads(
            subprocess.check_output([sys.executable, "-m", "branchwise_cli", *arguments], env=env, **options)
        )

    snapshot = run(cached.parent, "snapshot", "tiny/llama@v1", "--json")
    assert snapshot["revision"] == "a" * 40
    assert_pinned_json("snapshot", snapshot)
    answer = run(
        tmp_path / "nothing", "decide", "base:tiny/llama@v1", "-", input=json.dumps(REQUEST).encode()
    )
    assert answer["answers"] == Decider.load(f"base:{folder}").decide(REQUEST)["answers"]
