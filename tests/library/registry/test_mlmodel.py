"""A version as an MLflow model: its signature, its environment, and what `predict` takes."""

import json
import shutil
import zipfile
from pathlib import Path

import pandas
import pytest

from answers import save_encoder_checkpoint
from branchwise import Decider, InputError, Request
from branchwise.artifacts.checkpoint import RECIPE
from branchwise.lifecycle.revisions import store
from branchwise.loading.resolve import fetch_model
from branchwise.registry import mlmodel
from branchwise.registry.transfer import export_version, import_version
from branchwise.registry.versions import Registry
from branchwise.storage import checksums
from toy_task import QUESTIONS

# isort: split
# After the registry, which turns its telemetry off.
from mlflow.models import Model
from mlflow.pyfunc import get_model_dependencies, load_model

TEXTS = ["a red box", "a small one"]


def register(folder, backbone, name, state=None):
    save_encoder_checkpoint(folder, backbone, "apart", name)
    if state:
        questions = {name: question | {"label": name} for name, question in QUESTIONS.items()}
        source = {"files": "boxes.csv", "state": state, "questions": questions}
        (folder / RECIPE).write_text(json.dumps({"name": name, "sources": [source]}))
    return import_version(Registry(), folder)


@pytest.fixture(scope="module")
def version(backbone_of, tmp_path_factory):
    state = {"text": "text", "weight": "weight", "city": "sender.city"}
    return register(tmp_path_factory.mktemp("signed"), backbone_of("bert"), "signed", state)


def find_stored(version):
    return Path(version.source.removeprefix("file://"))


def check_outputs(signature, answered):
    for column in signature.outputs:
        assert (answered[column.name].dtype == float) == (column.type.name == "double"), column.name


def test_the_signature_names_the_columns_and_changes_no_input(version):
    model, decider = load_model(version.source), Decider.load(find_stored(version))
    assert model.metadata.signature.inputs.input_names() == ["text", "weight", "sender.city"]

    rows = [
        {"Text": TEXTS[0], "weight": 2**60 + 1, "sender": {"city": "red"}, "unread": 1},
        {"Text": TEXTS[1], "weight": 3, "sender": {"city": "blue"}, "unread": None},
    ]
    frame = pandas.DataFrame(rows, index=[7, 2])
    answered = model.predict(frame)
    assert answered.equals(decider.decide_many(frame)) and answered["error"].isna().all()
    check_outputs(model.metadata.signature, answered)
    listed = json.loads(json.dumps(model.predict(rows), allow_nan=False))
    assert [row["size"] for row in listed] == answered["size"].tolist()

    request = {"state": {"text": TEXTS[0]}, "questions": QUESTIONS}
    for one in (TEXTS[0], request, Request(**request), {"state": TEXTS[0], "x_ask": ["size"]}):
        assert model.predict(one) == decider.decide(one)
    for many in ([], TEXTS, [request, TEXTS[0]], [Request(**request)], pandas.Series([request])):
        assert model.predict(many) == decider.decide_many(many)
    for questions in (QUESTIONS, json.dumps(QUESTIONS)):
        assert model.predict(pandas.DataFrame([request | {"questions": questions}])) == [
            decider.decide(request)
        ]
    with pytest.raises(InputError, match="has no column 'weight'"):
        model.predict(frame.drop(columns="weight"))


@pytest.mark.parametrize("state", [None, "questions"])
def test_a_model_of_one_text_takes_it_under_any_name(backbone_of, tmp_path, state):
    version = register(tmp_path, backbone_of("bert"), f"signed-{state}", state)
    model, decider = load_model(version.source), Decider.load(find_stored(version))
    assert model.metadata.signature.inputs.input_names() == [state or "state"]
    for given in (
        pandas.Series(TEXTS),
        *(pandas.DataFrame({name: TEXTS}) for name in ("questions", "state")),
    ):
        answered = model.predict(given)
        assert answered.equals(decider.decide_many(given))
        check_outputs(model.metadata.signature, answered)


def test_a_model_without_questions_is_signed_for_requests(shelf):
    model = load_model(shelf.registry.resolve(shelf.add()).source)
    signature = model.metadata.signature
    assert signature.inputs.input_names() == ["state", "questions"]
    (response,) = model.predict(pandas.DataFrame({"state": TEXTS[:1], "questions": json.dumps(QUESTIONS)}))
    assert list(response) == signature.outputs.input_names()


def test_successors_exports_and_imports_are_signed_and_carry_one_wheel(version, tmp_path, monkeypatch):
    registry = Registry()
    signature = Model.load(find_stored(version)).signature

    def check(folder):
        assert Model.load(folder).signature == signature
        (wheel,) = (folder / "wheels").iterdir()
        *pins, last = (folder / "requirements.txt").read_text().splitlines()
        assert folder / last == wheel and f"pandas=={pandas.__version__}" in pins
        assert not any("+" in pin or pin.startswith(("ray", "deepspeed", "branchwise")) for pin in pins)
        assert get_model_dependencies(str(folder), "conda") == str(folder / "conda.yaml")
        checksums.verify(folder, "It")
        return wheel

    export_version(registry, version.uri, tmp_path / "export", False)
    wheel = check(tmp_path / "export/checkpoint")
    assert "branchwise/pyfunc.py" in zipfile.ZipFile(wheel).namelist()

    monkeypatch.setattr(mlmodel, "_build_wheel", lambda: ("later.whl", b""))
    successor = registry.resolve(store(fetch_model(version.uri), "the same", {}))
    assert check(registry.fetch(successor)).name == "later.whl"
    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "elsewhere"))
    imported = import_version(Registry(), tmp_path / "export")
    assert imported.digest == version.digest
    assert check(Registry().fetch(imported)).name == "later.whl"


@pytest.mark.slow
def test_a_tracking_server_gets_the_same_files(version, server, tmp_path, monkeypatch):
    export_version(Registry(), version.uri, tmp_path / "export", False)
    monkeypatch.setattr(mlmodel, "_build_wheel", lambda: ("later.whl", b""))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    folder = Registry().fetch(import_version(Registry(), tmp_path / "export"))
    assert Model.load(folder).signature == Model.load(find_stored(version)).signature
    assert [wheel.name for wheel in (folder / "wheels").iterdir()] == ["later.whl"]
    checksums.verify(folder, "It", version.digest)


def test_a_version_from_before_signatures_answers_and_is_exported_with_one(backbone_of, tmp_path):
    (tmp_path / "folder").mkdir()
    version = register(tmp_path / "folder", backbone_of("bert"), "unsigned", "text")
    stored = find_stored(version)
    shutil.rmtree(stored / "wheels")
    for name in ("requirements.txt", "python_env.yaml", "conda.yaml"):
        (stored / name).unlink()
    Model(flavors={"python_function": {"loader_module": "branchwise.pyfunc"}}).save(stored / "MLmodel")
    assert load_model(version.source).predict(TEXTS) == Decider.load(find_stored(version)).decide_many(TEXTS)
    export_version(Registry(), version.uri, tmp_path / "export", False)
    assert Model.load(tmp_path / "export/checkpoint").signature.inputs.input_names() == ["text"]
    assert import_version(Registry(), tmp_path / "export") == version


def test_a_backbones_own_requirements_keep_their_checksum(tmp_path):
    (tmp_path / "requirements.txt").write_text("torch\n")
    assert checksums.list_names(tmp_path) == ["requirements.txt"]
