"""Backbones from a hub, starting with an empty cache."""

import shutil
import time

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer, PreTrainedModel

from branchwise import Decider, InputError
from branchwise.artifacts.backbones import describe_backbone, snapshot
from branchwise.storage import checksums
from branchwise.storage.location import Location
from calling import REQUEST
from hub import COMMIT, TOKEN, shard
from tiny import FAMILIES, save_backbone


def answers(backbone):
    return Decider.load(f"base:{backbone}").decide(REQUEST)["answers"]


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_answers_as_from_a_folder(hub, backbone_of, tmp_path, family, is_sharded, is_mirror):
    hub.is_mirror = is_mirror
    folder = shutil.copytree(backbone_of(family), tmp_path / "published")
    name = hub.publish(f"tiny/{family}", shard(folder) if is_sharded else folder)
    assert answers(name) == answers(backbone_of(family))
    assert not [path for path in hub.requests if path.startswith("/api/models")]
    hub.requests.clear()
    answers(name)
    assert not hub.requests


def test_describing_a_backbone_downloads_no_weights(hub, backbone):
    spec, _ = describe_backbone(hub.publish("tiny/llama", backbone))
    assert spec.backbone.revision == COMMIT
    assert not [path for path in hub.requests if "safetensors" in path]


def test_a_vocabulary_in_the_older_two_files_is_fetched(hub, backbone_of, tmp_path):
    folder = shutil.copytree(backbone_of("qwen2"), tmp_path / "published")
    AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert answers(hub.publish("tiny/qwen2", folder)) == answers(folder)


def test_a_429_and_a_dropped_download_are_tried_again(hub, backbone, no_waiting):
    hub.limited.update({"config.json": 1, "tokenizer_config.json": 2})
    hub.dropped.update({"tokenizer.json": 1, "model.safetensors": 2})
    assert answers(hub.publish("tiny/llama", backbone)) == answers(backbone)
    assert hub.limited.total() == hub.dropped.total() == 0


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
)
@pytest.mark.parametrize(("fault", "message"), [("limited", "is limiting"), ("dropped", "Cannot load")])
def test_a_lasting_fault_is_an_error_and_spoils_no_later_load(
    hub, backbone_of, no_waiting, name, fault, message
):
    published = hub.publish("tiny/gemma", backbone_of("gemma"))
    getattr(hub, fault)[name] = 1000
    with pytest.raises(InputError, match=message):
        answers(published)
    getattr(hub, fault).clear()
    assert answers(published) == answers(backbone_of("gemma"))


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_gated_backbone_asks_for_a_token_and_loads_with_it(hub, backbone, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    hub.gated.add(name := hub.publish("tiny/llama", backbone))
    with pytest.raises(InputError, match=r"is gated.*HF_TOKEN"):
        answers(name)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert answers(name) == answers(backbone)


@pytest.mark.parametrize(
    ("name", "message"), [("tiny/typo", "no such repository.*HF_TOKEN"), ("tiny/llama@v9", "no such branch")]
)
def test_a_wrong_name_is_told_apart(hub, backbone, name, message):
    hub.publish("tiny/llama", backbone)
    with pytest.raises(InputError, match=message):
        answers(name)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_backbone_without_its_tokenizer_is_refused(hub, backbone_of, tmp_path, family):
    folder = shutil.copytree(backbone_of(family), tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    for name in (folder, hub.publish("tiny/bare", folder)):
        with pytest.raises(InputError, match=r"tokenizer.json is missing|Cannot load"):
            answers(name)


def test_a_backbone_with_pickled_weights_only_is_refused(hub, backbone, tmp_path):
    folder = shutil.copytree(backbone, tmp_path / "pickled")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="has no safetensors weights"):
        answers(hub.publish("tiny/pickled", folder))


def test_another_models_far_smaller_tokenizer_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"its config 5,000"):
        answers(save_backbone(tmp_path, vocab_size=5000))


def test_no_kernels_are_asked_of_the_hub(backbone, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda self, on, *rest, **_: asked.append(on))
    answers(backbone)
    assert not any(asked)


@pytest.mark.parametrize("completed_by", ["snapshot", "loading"])
@pytest.mark.parametrize("in_a_store", [False, True])
def test_a_snapshot_without_its_tokenizer_is_completed(
    hub, backbone_of, bucket, tmp_path, monkeypatch, in_a_store, completed_by
):
    folder, storage = backbone_of("gemma"), bucket if in_a_store else Location.at(tmp_path / "storage")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(storage))
    stored, bare = storage / "backbones" / "tiny/gemma", ("config.json", "model.safetensors")
    sums = {name: checksums.hash_file(folder / name) for name in bare}
    (stored / COMMIT).upload({name: folder / name for name in bare}, sums)
    (stored / "refs" / "main").write_bytes(COMMIT.encode())
    with pytest.raises(InputError, match=r"has no tokenizer.*branchwise snapshot tiny/gemma"):
        answers("tiny/gemma")  # this machine now has a copy that lacks it too

    {"snapshot": snapshot, "loading": answers}[completed_by](hub.publish("tiny/gemma", folder))
    hub.repositories.clear()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert (stored / COMMIT).is_whole()
    assert answers("tiny/gemma") == answers(folder)


def test_a_second_snapshot_takes_the_hubs_newer_commit(hub, backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "storage"))
    assert snapshot(name := hub.publish("tiny/llama", backbone))[0].revision == COMMIT
    hub.commit = "f" * 40
    assert snapshot(name)[0].revision == describe_backbone(name)[0].backbone.revision == hub.commit
