"""A model answers from the folders that it was made with, or not at all."""

import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from answers import save_checkpoint, save_encoder_checkpoint, write_records
from branchwise import Decider, InputError
from branchwise.artifacts.backbones import pin
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.escalate import set_escalation
from branchwise.lifecycle.versions import import_model
from branchwise.loading.resolve import fetch_model, find_model
from branchwise.storage import checksums
from published import as_kev, save_any2jev, save_chat_model
from toy_task import QUESTIONS, boxes

REQUEST = {"state": "the box is red", "questions": QUESTIONS}
LABELLED = {"colour": QUESTIONS["colour"] | {"label": "red"}}


def retrain(folder):
    """Writes other weights into the same file, and leaves its size and its time as they were."""
    file = folder / "model.safetensors"
    before = file.stat()
    weights = {name: value + 0.2 * torch.randn_like(value) for name, value in load_file(file).items()}
    save_file(weights, other := folder.with_name("other.safetensors"), {"format": "pt"})
    shutil.copyfile(other, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def answers(model):
    return Decider.load(model).decide(REQUEST)["answers"]


def changed(folder, file="model.safetensors"):
    return pytest.raises(InputError, match=f"{re.escape(str(folder))} is not as it was.*{file}")


@pytest.fixture
def records(tmp_path):
    return write_records(
        tmp_path / "held-out.jsonl", [{"state": s, "questions": LABELLED} for s in boxes(40)]
    )


@pytest.fixture
def encoder(backbone_of, tmp_path):
    return shutil.copytree(backbone_of("bert"), tmp_path / "encoder")


def test_an_imported_version_is_refused_once_its_folder_changes_and_answers_once_it_is_restored(tmp_path):
    folder = save_chat_model(tmp_path / "pinned-chat")
    version = import_model(f"chat:{folder}").model
    before = answers(version)
    kept = shutil.copytree(folder, tmp_path / "kept")
    (folder / "README.md").write_text("A note.")
    (folder / "train_results.json").write_text("{}")
    (folder / "config.json").touch()
    assert answers(version) == before
    retrain(folder)
    with changed(folder):
        answers(version)
    assert answers(f"chat:{folder}") != before
    shutil.copytree(kept, folder, dirs_exist_ok=True)
    assert answers(version) == before


@pytest.mark.parametrize("file", ["config.json", "1_Pooling/config.json", "adapter_config.json"])
def test_settings_are_pinned_as_weights_are(encoder, tmp_path, file):
    model = save_encoder_checkpoint(tmp_path / "model", encoder, "apart")
    with (encoder / file).open("a") as settings:
        settings.write(" ")
    with changed(encoder, file):
        answers(model)


def test_a_folder_in_a_store_is_pinned_and_its_new_content_is_not_taken_for_the_old(
    encoder, bucket, tmp_path
):
    def upload():
        sums = checksums.hash_folder(encoder)
        (bucket / "encoder").upload({name: encoder / name for name in sums}, sums)

    upload()
    first = save_encoder_checkpoint(tmp_path / "first", bucket / "encoder", "apart")
    before = answers(first)
    retrain(encoder)
    upload()
    assert answers(save_encoder_checkpoint(tmp_path / "second", bucket / "encoder", "apart")) != before
    with pytest.MonkeyPatch.context() as patch, changed(bucket / "encoder"):
        patch.setenv("BRANCHWISE_HOME", str(tmp_path / "another-machine"))
        answers(first)


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_a_loaded_model_keeps_its_answers_while_its_files_are_written_over(kind, encoder, tmp_path):
    folder = encoder if kind == "base" else save_chat_model(tmp_path / "chat")
    decider = Decider.load(f"{kind}:{folder}", cache_mb=0)
    before = decider.decide(REQUEST)
    retrain(folder)
    assert decider.decide(REQUEST) == before


def test_a_model_with_no_pin_loads_and_its_successor_has_one(encoder, records, tmp_path):
    model = save_encoder_checkpoint(tmp_path / "model", encoder, "apart")
    before = answers(model)
    manifest = Manifest.read(model)
    manifest.spec.backbone.files = None
    manifest.write(model)
    assert find_model(model).manifest.spec.backbone.files is None
    assert answers(model) == before
    calibrate(str(model), records)
    retrain(encoder)
    with changed(encoder):
        answers(model)


@pytest.mark.parametrize("kind", ["chat", "base", "hub", "its backbone", "calibrated in place"])
def test_a_pair_is_refused_once_its_larger_model_changes(kind, encoder, records, tmp_path):
    small = save_encoder_checkpoint(tmp_path / "small", encoder, "apart")
    folder = save_chat_model(tmp_path / "large")
    larger = f"{kind}:{folder}"
    if kind == "hub":
        save_any2jev(folder, tmp_path / "any2jev")
        larger = f"hub:{as_kev(tmp_path / 'any2jev', tmp_path / 'kev')}"
    elif " " in kind:
        larger = str(save_checkpoint(tmp_path / "larger", folder))
    set_escalation(str(small), records, larger, 1.0, None, is_dry_run=False)
    assert answers(small)["colour"]["x_escalated"]
    if kind == "calibrated in place":
        calibrate(larger, records)
    else:
        retrain(folder)
    with pytest.raises(InputError, match=f"{re.escape(larger)}:? .*has changed"):
        Decider.load(small)


def test_a_fingerprint_follows_content_and_not_times(tmp_path):
    folder = save_chat_model(tmp_path / "chat")
    first = fetch_model(f"chat:{folder}")
    (folder / "model.safetensors").touch()
    touched = fetch_model(f"chat:{folder}")
    assert (touched.fingerprint, touched.checkpoint) == (first.fingerprint, first.checkpoint)
    retrain(folder)
    assert fetch_model(f"chat:{folder}").fingerprint != first.fingerprint


@pytest.mark.parametrize("lists_checksums", [True, False])
def test_a_stores_folder_gets_its_files_pin_and_is_downloaded_only_if_it_lists_none(
    encoder, bucket, tmp_path, monkeypatch, lists_checksums
):
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "new-home"))
    (encoder / "checkpoint-5").mkdir()
    for name in ("notes.txt", "checkpoint-5/model.safetensors", ".part.safetensors"):
        (encoder / name).write_text("not loaded")
    sums = checksums.hash_folder(encoder)
    (bucket / "listed").upload({name: encoder / name for name in sums}, sums)
    if not lists_checksums:
        (bucket / "listed" / checksums.FILE).remove()
    assert list(pin(str(bucket / "listed")).files.items()) == list(pin(str(encoder)).files.items())
    assert any((tmp_path / "new-home").rglob("model.safetensors")) != lists_checksums
