import json
import shutil

import pandas
import pytest

from branchwise import Decider, InputError
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from calling import command


def test_a_version_moves_whole_to_another_registry(shelf, tmp_path, monkeypatch, capsys):
    records = shelf.label_records(0, 40)
    uri, out = shelf.add(records), tmp_path / "export"
    expected = Decider.load(uri).decide_many(records)
    command(capsys, "models", "export", uri, out, "--records")
    for name, flags in {"bare": [], "told": ["--no-records"]}.items():
        command(capsys, "models", "export", uri, tmp_path / name, *flags)
        names = {path.name for path in (tmp_path / name).iterdir()}
        assert names == {"checkpoint", "checksums.json", "export.json"}

    monkeypatch.setenv("BRANCHWISE_HOME", str(tmp_path / "elsewhere"))
    registry = Registry()
    for name, damage, message in [
        ("checkpoint/head.safetensors", lambda path: path.write_bytes(b""), "has changed"),
        ("validation.jsonl", lambda path: path.unlink(), "is missing"),
        ("checkpoint/more.json", lambda path: path.write_text("{}"), "was added"),
        ("checkpoint/link", lambda path: path.symlink_to(out), "is a link"),
    ]:
        damage(shutil.copytree(out, tmp_path / message) / name)
        with pytest.raises(InputError, match=message):
            import_version(registry, tmp_path / message)
    with pytest.raises(InputError, match="has changed"):
        import_version(registry, tmp_path / "has changed" / "checkpoint")
    version = import_version(registry, tmp_path / "bare")
    refusal = Gate(load_policy()).promote(version.uri)
    assert not refusal.promoted and "models export --records" in refusal.explanation
    version = registry.resolve(version.uri)
    assert [import_version(registry, out)] == registry.versions() == [version]
    assert version.metrics == {"test.accuracy": 0.5}
    assert Decider.load(version.uri).decide_many(records) == expected
    assert Gate(load_policy()).promote(version.uri).dump()["promoted"]


def test_pyfunc_loads_a_version_and_predicts(shelf, home, monkeypatch):
    import mlflow.pyfunc

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home / 'mlflow.db'}")
    records = shelf.label_records(0, 3)
    model, labels = mlflow.pyfunc.load_model(shelf.add()), [r["questions"]["q"]["label"] for r in records]
    frame = pandas.DataFrame([record | {"questions": json.dumps(record["questions"])} for record in records])
    for responses in (model.predict(records), model.predict(frame), map(model.predict, records)):
        assert [response["answers"]["q"]["choice"] for response in responses] == labels
    with pytest.raises(InputError, match=r"requests\[1\]: state: Field required"):
        model.predict(frame.assign(state=["a box", None, "a box"]))
