"""An ONNX export answers as its model does, without torch."""

import json
import multiprocessing
import shutil
import subprocess
import sys
import tarfile

import pandas
import pytest

from answers import save_checkpoint, save_encoder_checkpoint
from archives import ARCHIVES
from branchwise import Decider, InputError, TokenLimitError
from branchwise.formats.manifest import Escalation, Manifest
from branchwise.lifecycle.onnx import export_onnx
from branchwise.lifecycle.versions import import_model
from branchwise.loading.resolve import fetch_model
from calling import command
from tiny import ENCODERS, numbers, random_requests, save_encoder, sentence_files
from toy_task import QUESTIONS

HEAVY = ["torch", "transformers", "peft", "ray", "deepspeed", "mlflow", "numba", "scipy", "pandas", "pyarrow"]


def assert_alike(found, expected, tolerance=1e-4):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_alike(list(found.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list):
        for own, other in zip(found, expected, strict=True):
            assert_alike(own, other, tolerance)
    else:
        assert found == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected)


def change(folder, **changes):
    Manifest.read(folder).model_copy(update=changes).write(folder)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Trained models: one with columns, promises and a guard, and one with words. Each has an export."""
    root = tmp_path_factory.mktemp("stored")
    requests = {}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("blended", "worded"):
            with tarfile.open(ARCHIVES / f"{name}-2.tar.xz") as file:
                file.extractall(root / name, filter="data")
            patch.setenv("BRANCHWISE_STORAGE", str(root / name / "home"))
            export_onnx(str(root / name / name), root / name / "onnx")
            requests[name] = json.loads((root / name / "expected.json").read_text())
    return root, requests


@pytest.mark.parametrize("kind", [*ENCODERS, "cls"])
def test_every_architecture_answers_any_request_as_its_model_does(kind, backbone_of, tmp_path):
    if kind == "cls":
        backbone = save_encoder(tmp_path / "backbone", "bert", sentence_files(pooling="cls_token"))
    else:
        backbone = backbone_of(kind)
    model = save_encoder_checkpoint(tmp_path / "model", backbone, "apart")
    export_onnx(str(model), tmp_path / "onnx")
    requests = [*random_requests(0, 12), {"state": "a red box", "questions": QUESTIONS}]
    expected = Decider.load(model).decide_many(requests)
    shutil.rmtree(model)
    assert_alike(Decider.load(tmp_path / "onnx").decide_many(requests), expected)


@pytest.mark.parametrize("name", ["blended", "worded"])
def test_words_guard_and_promises_answer_where_torch_cannot_be_imported(stored, name):
    root, expected = stored[0], stored[1][name]
    script = f"""
import json, sys
sys.modules.update(dict.fromkeys({HEAVY}))
from branchwise import Decider, InputError
print(json.dumps(Decider.load(sys.argv[1]).decide_many(json.load(sys.stdin))))
try:
    Decider.load("models:/tickets/1")
except InputError as error:
    print(error)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, root / name / "onnx"],
        input=json.dumps(expected["requests"]),
        text=True,
    )
    responses, refusal = printed.splitlines()
    assert "the small runtime reads nothing else" in refusal
    marks = ["x_warnings", "x_action" if name == "blended" else ":words"]
    assert all(mark in responses for mark in marks)
    for found, stored_response in zip(json.loads(responses), expected[name], strict=True):
        assert_alike(found["answers"], stored_response["answers"])
        assert found.get("x_warnings") == stored_response.get("x_warnings")


def test_a_data_frame_an_explanation_and_a_limit_are_as_for_the_model(stored, monkeypatch):
    root = stored[0] / "worded"
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(root / "home"))
    full, small = Decider.load(root / "worded"), Decider.load(root / "onnx")
    frame = pandas.DataFrame({"text": ["a small red round box", "the box", None]})
    pandas.testing.assert_frame_equal(small.decide_many(frame), full.decide_many(frame), atol=1e-4)
    request = {"state": "the small red round box", "x_ask": "all", "x_explain": True}
    assert_alike(small.decide(request), full.decide(request))
    assert small.questions == full.questions
    with pytest.raises(TokenLimitError):
        small.decide("box " * 40_000)


def test_an_int8_version_stays_near_its_fp32_self_whatever_its_batch(backbone_of, tmp_path, capsys):
    model = save_encoder_checkpoint(tmp_path / "model", backbone_of("bert"), "apart")
    change(model, precision="int8")
    assert command(capsys, "models", "export", model, tmp_path / "onnx", "--onnx")["model"] == str(model)
    requests = random_requests(1, 8)

    def answer(precision, batches):
        decider = Decider.load(tmp_path / "onnx", precision=precision)
        responses = [response for batch in batches for response in decider.decide_many(batch)]
        return [p for one in responses for answer in one["answers"].values() for p in numbers(answer)]

    together, exact = answer("auto", [requests]), answer("fp32", [requests])
    assert together == pytest.approx(answer("auto", [[request] for request in requests]), abs=1e-3)
    assert together == pytest.approx(exact, abs=0.1) and together != pytest.approx(exact, abs=1e-5)
    with pytest.raises(InputError, match="in int8 and fp32, and cannot run in bf16"):
        Decider.load(tmp_path / "onnx", precision="bf16")


def test_the_child_of_a_fork_answers(stored, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    decider = Decider.load(stored[0] / "worded/onnx")
    states = [f"the {'box ' * count}" for count in range(60)]
    expected = decider.decide_many(states)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_alike(decider.decide_many(states), expected), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_what_cannot_be_exported_is_refused_by_name(backbone, backbone_of, tmp_path):
    causal = save_checkpoint(tmp_path / "causal", backbone)
    joint = save_encoder_checkpoint(tmp_path / "joint", backbone_of("bert"), "joint")
    pair = save_encoder_checkpoint(tmp_path / "pair", backbone_of("bert"), "apart")
    change(pair, escalation=Escalation(to=str(causal), created=None, share=0.1))
    for model, cause in (
        (causal, "a causal model"),
        (joint, "`joint` layout"),
        (pair, f"escalates to {causal}"),
    ):
        with pytest.raises(InputError, match=cause):
            export_onnx(str(model), tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()
    change(pair, escalation=None)
    with pytest.raises(InputError, match="is not empty"):
        export_onnx(str(pair), causal)


def test_only_decider_takes_an_export_and_only_a_whole_one(stored, tmp_path):
    folder = shutil.copytree(stored[0] / "worded/onnx", tmp_path / "onnx")
    for use in (fetch_model, import_model):
        with pytest.raises(InputError, match="is an ONNX export"):
            use(str(folder))
    (folder / "handler.py").touch()
    assert Decider.load(folder).questions
    with (folder / "embeddings.npy").open("ab") as file:
        file.write(b"0")
    with pytest.raises(InputError, match=r"damaged: embeddings\.npy has changed"):
        Decider.load(folder)
    (folder / "onnx.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        Decider.load(folder)
    (folder / "onnx.json").unlink()
    with pytest.raises(InputError, match=r"damaged: onnx\.json is missing"):
        Decider.load(folder)
