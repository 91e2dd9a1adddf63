"""From a log to records and data sets, and what an erasure does to those that were made before it."""

import json
import shutil
import tarfile
from datetime import date
from pathlib import Path

import pytest

from answers import save_checkpoint
from archives import ARCHIVES
from branchwise import InputError
from branchwise.artifacts.dataset import Dataset, read_records
from branchwise.artifacts.erasures import Erasures
from branchwise.formats.dataset import SPLITS
from branchwise.formats.decision_log import LogEntry, dump_line
from branchwise.formats.manifest import Manifest
from branchwise.lifecycle.revisions import write_revision
from branchwise.storage.location import Location
from branchwise_pipelines.decision_log.join import LogReader
from branchwise_pipelines.feedback.erasing import erase
from branchwise_pipelines.feedback.export import export
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.ingest.preview import kept_entries
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.driver.setup import check_unchanged, set_up
from calling import command
from logged import decision, outcome, write_log

SHARES = dict.fromkeys(SPLITS[1:], 0.1)


@pytest.fixture(autouse=True)
def own_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "storage"))


def exported(folder, decisions, name=None):
    told = [outcome(each, label="red") for each in decisions]
    log = write_log(folder / "log", decisions, told)
    export(LogReader(log), Location.at(folder / "records"), SHARES, name)
    return log


def make_recipe(folder, **keys):
    files = {split: f"records/{split}.jsonl" for split in SPLITS}
    return Recipe(name="own", data_root=folder, sources=[{"files": files}], **keys)


def read_states(folder):
    return sorted(json.loads(entry["record"])["state"] for entry in kept_entries(make_recipe(folder)))


def requests(count):
    return [decision(f"state {number:02}", seconds=0.125 + number / 4) for number in range(count)]


def without_ids(folder):
    """As records were written before they had any."""
    for file in folder.glob("*.jsonl"):
        records = [json.loads(line) for line in file.read_text().splitlines()]
        file.write_text("".join(json.dumps(each | {"x_request_id": None}) + "\n" for each in records))


def test_a_state_that_recurs_stays_in_one_split_of_a_private_folder(tmp_path, caplog):
    decisions = [decision(f"state {number % 20}", seconds=number) for number in range(100)]
    exported(tmp_path, [*decisions, decision(model="models:/other/1")], "boxes")
    folder = tmp_path / "records"
    splits = [[record.state for _, record in read_records(folder / f"{s}.jsonl", s)] for s in SPLITS]
    assert [(len(states), len(set(states))) for states in splits] == [(70, 14), *[(10, 2)] * 3]
    assert "another model than boxes answered them: 1." in caplog.text
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}


def test_the_command_keeps_a_label_that_recurs_off_the_menu(tmp_path, capsys):
    decisions = requests(6)
    told = [outcome(each, label=label) for each, label in zip(decisions, ["pink"] * 5 + ["rde"], strict=True)]
    log = write_log(tmp_path / "log", decisions, told)
    result = command(capsys, "feedback", "records", log.root, "--out", tmp_path / "records")
    assert (result["outcomes"]["used"], result["outcomes"]["unmatched"]) == (5, 1)
    labels = [
        json.loads(each["record"])["questions"]["colour"]["label"]
        for each in kept_entries(make_recipe(tmp_path))
    ]
    assert labels == ["pink"] * 5
    (unmatched,) = map(json.loads, (tmp_path / "records/unmatched.jsonl").read_text().splitlines())
    assert (unmatched["request_id"], unmatched["label"]) == (decisions[5].request_id, "rde")


@pytest.mark.parametrize("has_ids", [True, False])
def test_earlier_records_lose_the_erased_request_and_no_other(tmp_path, caplog, has_ids):
    """The storage has never met the log, and the erasure names only an id."""
    decisions = [*requests(20), decision("state 03", seconds=9.5)]
    log = exported(tmp_path, decisions)
    if not has_ids:
        without_ids(tmp_path / "records")
    log.append("erased", [dump_line(LogEntry(request_id=decisions.pop(3).request_id))])
    assert read_states(tmp_path) == sorted(each.state for each in decisions)
    assert "records of erased requests are left out: 1." in caplog.text
    assert len(list(read_records(tmp_path / "records/train.jsonl", "train"))) == 14


def test_an_erasure_outlasts_the_retention_and_the_log(tmp_path):
    decisions = requests(20)
    log = exported(tmp_path, decisions)
    without_ids(tmp_path / "records")
    erase(log, {decisions.pop(3).request_id})
    log.expire(date(2100, 1, 1))
    assert len(log.erased()) == 1
    shutil.rmtree(tmp_path / "log")
    assert read_states(tmp_path) == [each.state for each in decisions]


def test_an_erased_request_is_not_reused_resumed_or_replayed(cluster, backbone, tmp_path, caplog):
    decisions = requests(20)
    log = exported(tmp_path, decisions)
    recipe = make_recipe(tmp_path, backbone=str(backbone))
    begun, _ = set_up(recipe)
    check_unchanged(recipe, begun)
    log.append("erased", [dump_line(LogEntry(request_id=decisions[3].request_id))])

    def trains_on(folder):
        return {record.state for _, record in Dataset.at(folder).records("train")}

    others = trains_on(begun.dataset) - {"state 03"}
    assert len(others) == 13 and trains_on(ingest(recipe)[0]) == others
    with pytest.raises(InputError, match=r"since been erased: 1\. Start a new run"):
        check_unchanged(recipe, begun)

    parent = save_checkpoint(tmp_path / "parent", backbone)
    write_revision(parent, Manifest.read(parent).model_copy(update={"lineage": begun.manifest.lineage}))
    continued = make_recipe(tmp_path, start_from=str(parent), replay=0.2)
    child, _ = set_up(continued)
    assert list(map(trains_on, child.replayed)) == [others]
    assert "are not replayed: 1." in caplog.text
    check_unchanged(continued, child)


def test_the_erasures_that_a_release_stored_still_hold(tmp_path):
    with tarfile.open(ARCHIVES / "erasures-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    erasures = Erasures.load()
    erased, kept = map(json.loads, Path(tmp_path, "records.jsonl").read_text().splitlines())
    for fields in ({}, {"x_request_id": None}):
        assert erasures.covers(erased | fields, "") and not erasures.covers(kept | fields, "")
