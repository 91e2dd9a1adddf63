import json

import pytest
from pydantic import BaseModel

from answers import save_checkpoint
from branchwise import Decider
from branchwise.errors import InputError
from branchwise.formats import dataset
from branchwise.formats.versioned import StoredFormat
from branchwise.formats.yaml import Versioned, read_settings, yaml_format

UPGRADES = (
    lambda first: {"minutes": float(first["hours"]) * 60},
    lambda second: {"seconds": second["minutes"] * 60},
)


class Duration(BaseModel):
    format_version: int
    seconds: float


class TypedDuration(Versioned):
    stored_as = yaml_format("the duration", UPGRADES)

    seconds: float


@pytest.mark.parametrize(
    "stored",
    [
        {"format_version": 1, "hours": 1},
        {"format_version": 2, "minutes": 60},
        {"format_version": 3, "seconds": 3600},
    ],
)
def test_every_released_version_is_read_as_the_latest(stored):
    read = StoredFormat("the duration", UPGRADES).parse(Duration, stored)
    assert read == Duration(format_version=3, seconds=3600)


@pytest.mark.parametrize("version", [0, 4, None, "two", True])
def test_any_other_version_is_refused(version):
    with pytest.raises(InputError, match="this release reads versions 1 to 3"):
        StoredFormat("the duration", UPGRADES).parse(Duration, {"format_version": version, "seconds": 1})


def test_a_typed_file_that_names_no_version_is_of_the_first(tmp_path):
    (tmp_path / "duration.yaml").write_text("hours: 2")
    assert read_settings(TypedDuration, tmp_path / "duration.yaml").seconds == 7200


@pytest.mark.parametrize("path", ["layers", "spec.experts", "spec.limits.layers", "calibration.bias"])
def test_a_checkpoint_with_a_key_from_a_later_release_is_refused(backbone, tmp_path, path):
    file = save_checkpoint(tmp_path / "model", backbone) / "manifest.json"
    section = manifest = json.loads(file.read_text())
    *parents, key = path.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = 1
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=f"the key '{path}', which this release does not know"):
        Decider.load(file.parent)


def test_a_record_is_upgraded_once_and_then_says_so(monkeypatch):
    louder = StoredFormat(
        "the record", [lambda first: first | {"state": f"{first['state']}!"}], default_version=1
    )
    monkeypatch.setattr(dataset, "RECORD_FORMAT", louder)
    first = json.dumps(
        {"state": "Help", "questions": {"q": {"type": "noul", "instructions": "Urgent?", "label": True}}}
    )
    second = dataset.load_record(first).as_json()
    assert dataset.load_record(second).state == dataset.load_record_fields(first)["state"] == "Help!"
