import tarfile

from archives import ARCHIVES
from branchwise.artifacts.dataset import Dataset
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.review.mistakes import likely_wrong, second_opinions
from toy_task import COLOURS


def test_a_cross_validated_model_judges_its_own_rows_and_needs_no_weaker_judge(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVES / "blended-2.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    monkeypatch.setenv("BRANCHWISE_STORAGE", str(tmp_path / "home"))
    records = list(Dataset.at(tmp_path / "dataset").records("train"))
    changed = records[5][1].questions["colour"]
    changed.label = next(colour for colour in COLOURS if colour != changed.label)
    opinions = second_opinions(fetch_model(tmp_path / "blended"), records, LocalPredictor(), frozen=None)
    listed = [opinion.row for opinion in likely_wrong(records, opinions) if opinion.question_id == "colour"]
    assert 5 in listed and len(listed) < len(records) / 10
