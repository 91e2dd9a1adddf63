"""A home that an earlier release wrote resumes, serves and trains on, through the command."""

import json
import shutil

import pyarrow.parquet
import pytest

from archives import ARCHIVES, check_answers, check_response, stored_request, unpacked
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.clean.job import clean
from calling import call, endpoint
from commands import branchwise
from pinning import assert_pinned_json

OLDEST_RUN, *LATER_RUNS = sorted(ARCHIVES.glob("unfinished-*.tar.xz"))


@pytest.mark.parametrize(
    "archive",
    [OLDEST_RUN, *(pytest.param(path, marks=pytest.mark.slow) for path in LATER_RUNS)],
    ids=lambda path: path.name,
)
def test_an_unfinished_run_outlives_clean_and_ends_where_its_own_release_would_have(archive, tmp_path):
    with unpacked(archive, tmp_path) as root:
        assert clean((), lambda found: True).unfinished
        done = branchwise(*json.loads((root / "arguments.json").read_text()), "baseline=null", "--json")
        assert "There is a run named stopped" in done.stderr
        # Its own release gave no question a calibration of its own, and no bound.
        model = fetch_model("models:/boxes/1")
        folder = shutil.copytree(model.checkpoint.folder, tmp_path / "as it was calibrated")
        shared = model.manifest.calibration.model_copy(update={"by_question": [], "rows": None})
        model.with_manifest(calibration=shared).manifest.write(folder)
        check_answers(folder, root, tolerance=1e-3)
    if archive == OLDEST_RUN:  # which keys the result has depends on the run
        assert_pinned_json("run", json.loads(done.stdout))


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("version-*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_version_serves_scores_and_is_trained_on(archive, tmp_path):
    with unpacked(archive, tmp_path) as root:
        assert clean((), lambda found: True).freed
        with endpoint(root, "models:/boxes@champion", "--no-console") as (url, _):
            assert [call(url, path=path)[0] for path in ("/", "/docs", "/console/main.js")] == [404] * 3
            check_response(call(url, stored_request(root) | {"model": "boxes"})[1], root)
        scores = branchwise("score", "models:/boxes/1", "boxes.csv", "--out", "new-scores", "--json")
        assert json.loads(scores.stdout)["rows"] == 200
        # A job that began without the top probability ends without it.
        part = min(root.glob("scores/part-*"))
        columns = pyarrow.parquet.read_schema(part).names
        part.unlink()
        branchwise("score", "models:/boxes/1", "boxes.csv", "--out", "scores")
        assert pyarrow.parquet.read_schema(part).names == columns
        settings = ["start_from=models:/boxes/1", "replay=0.5", "train.stages=[{steps: 2}]"]
        trained = branchwise("train", "recipe.yaml", *settings, "train.workers=1", "--json")
        assert json.loads(trained.stdout)["steps"] == 2
