"""What each release stored still opens. A failure here is mended in the reader, never in the archive."""

import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet
import pytest

from archives import ARCHIVES, check_answers, unpacked
from branchwise import Decider
from branchwise.artifacts.checkpoint import Checkpoint
from branchwise.artifacts.dataset import Dataset, read_records
from branchwise.errors import InputError
from branchwise.formats.dataset import SPLITS
from branchwise.formats.decision_log import Decision, DecisionLog, Received, read_lines
from branchwise.formats.yaml import read_settings
from branchwise.lifecycle.costs import CostsFile
from branchwise.lifecycle.judge import find_champion
from branchwise.lifecycle.policy import load_policy
from branchwise.loading.resolve import fetch_model
from branchwise.registry.aliases import Aliases
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.stored import read_trained_recipe
from branchwise_pipelines.train.driver.setup import check_unchanged
from branchwise_pipelines.train.run_folder import RunFolder
from calling import command
from logged import match
from toy_task import QUESTIONS


@pytest.fixture(scope="module", params=sorted(ARCHIVES.glob("version-*.tar.xz")), ids=lambda path: path.name)
def root(request, tmp_path_factory):
    with unpacked(request.param, tmp_path_factory.mktemp("formats")) as root:
        yield root


def test_a_checkpoint_gives_the_answers_that_it_gave(root):
    (folder,) = root.glob("home/checkpoints/*")
    check_answers(folder, root)
    assert read_trained_recipe(Checkpoint(folder)).sources[0].questions.keys() == QUESTIONS.keys()
    assert len(fetch_model(folder).manifest.calibration.profiles) == len(QUESTIONS)


def test_the_registry_has_its_versions_history_canary_and_records(root):
    check_answers("models:/boxes@champion", root)
    aliases = Aliases(Registry(), "boxes")
    assert [(move.version, move.reason) for move in aliases.history()] == [(1, "fixture")]
    assert (aliases.canary("champion").version, aliases.canary("champion").is_shadow) == (2, True)
    assert len(find_champion(Registry(), "boxes").records) > 10


def test_an_export_is_known_for_the_version_that_it_came_from(root):
    assert import_version(Registry(), root / "export").uri == "models:/boxes/1"


def test_a_data_set_is_whole_and_its_checkpoint_knows_the_states(root):
    (folder,) = root.glob("home/datasets/*")
    records = {split: [record for _, record in read_records(folder, split)] for split in SPLITS}
    assert {split: len(own) for split, own in records.items()} == Dataset.at(folder).manifest().counts
    trained = fetch_model("models:/boxes/1").trained_states()
    assert trained and trained <= {record.state_hash() for record in records["train"]}


def test_a_runs_folder_still_fits_its_recipe(root):
    folder = RunFolder.find(RunFolder.read_id("first"))
    check_unchanged(Recipe.model_validate(folder.setup().recipe), folder.setup())
    assert folder.progress().steps_run == 6


def test_a_copied_home_is_read_in_place_of_the_original(root, tmp_path, monkeypatch):
    copy = shutil.copytree(root / "home", tmp_path / "home")
    for name in ("BRANCHWISE_HOME", "BRANCHWISE_STORAGE"):
        monkeypatch.setenv(name, str(copy))
    assert Path(RunFolder.find(RunFolder.read_id("first")).setup().dataset).is_relative_to(copy)
    assert Registry().resolve("models:/boxes/1").source.startswith(copy.as_uri())


def test_a_stored_version_knows_its_questions_and_reads_a_table(root, capsys):
    decider = Decider.load("models:/boxes/1")
    answers = decider.decide({"state": "a red box", "x_ask": "all"})["answers"]
    assert list(answers) == list(QUESTIONS) and not any("x_warnings" in own for own in answers.values())
    assert (
        command(capsys, "evaluate", "models:/boxes/1", "boxes.csv", "--letter-questions=0")["questions"]
        == 600
    )


def test_typed_files_mean_what_they_meant(root):
    assert load_recipe(root / "recipe.yaml").costs["round"].miss == 9
    assert read_settings(CostsFile, root / "costs.yaml").costs["colour"].review == 1
    assert load_policy(root / "policy.yaml").at_least.accuracy == 0.25
    assert [
        record.questions["round"].label for _, record in read_records(root / "records.jsonl", "test")
    ] == [True]


def test_finished_scores_are_not_made_again_by_a_later_release(root, capsys, monkeypatch):
    for module in ("branchwise", "branchwise_pipelines.score.plan"):
        monkeypatch.setattr(f"{module}.__version__", "99.0", raising=False)
    result = command(capsys, "score", "models:/boxes/1", "boxes.csv", "--out", "scores")
    assert result["rows"] == result["resumed"] == len(pyarrow.parquet.read_table(root / "scores")) == 200


def test_scores_with_their_text_are_not_made_again(root, capsys):
    with tarfile.open(ARCHIVES / "scores-1.tar.xz") as archive:
        archive.extractall(root, filter="data")
    arguments = ["score", "models:/boxes/1", "boxes.csv", "--out", "with-text"]
    assert command(capsys, *arguments, "--keep-text")["resumed"] == 200
    with pytest.raises(InputError, match="--keep-text"):
        command(capsys, *arguments)


def test_a_decision_log_gives_its_records(root):
    log = DecisionLog.open("log")
    decisions, outcomes = (
        [entry.model_validate_json(line) for file in log.files(kind) for _, line in read_lines(file)]
        for kind, entry in (("decisions", Decision), ("outcomes", Received))
    )
    colours = [case.record().questions["colour"] for case in match(decisions, outcomes)[0]]
    assert {(own.label, own.feedback and own.feedback.outcome) for own in colours} == {
        ("blue", None),
        (None, 1),
    }
    assert len(log.erased()) == 1


@pytest.mark.parametrize("damage", ["[]", '"text"', '{"format_version": 99}'])
@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("home/checkpoints/*/manifest.json", lambda file: fetch_model(file.parent)),
        ("home/datasets/*/dataset.json", lambda file: Dataset.at(file.parent).manifest()),
        ("home/runs/*/setup.json", lambda _: RunFolder.find(RunFolder.read_id("first")).setup()),
        ("export/export.json", lambda file: import_version(Registry(), file.parent)),
        ("log/log.json", lambda _: DecisionLog.open("log")),
    ],
)
def test_a_file_of_another_shape_or_a_later_release_is_refused_by_its_version(root, pattern, read, damage):
    (file,) = root.glob(pattern)
    whole = file.read_bytes()
    file.write_text(damage)
    try:
        with pytest.raises(InputError, match="has format version"):
            read(file)
    finally:
        file.write_bytes(whole)
