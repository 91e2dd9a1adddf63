"""From a team's own file to a model and to scores, with nothing but the command."""

import json
import subprocess
import time
from contextlib import suppress

import openpyxl
import psutil
import pyarrow.parquet
import pytest

from commands import COMMAND, branchwise

COLOURS = ["red", "green", "blue"]


@pytest.mark.slow
def test_a_workbook_becomes_a_model_and_a_killed_scoring_job_yields_each_row_once(tmp_path, backbone):
    book = openpyxl.Workbook()
    for row in [
        ["Boxes"],
        [],
        ["Text", "Colour"],
        *([f"the {COLOURS[n % 3]} box {n}", COLOURS[n % 3]] for n in range(60)),
    ]:
        book.active.append(row)
    book.save(tmp_path / "own boxes.xlsx")
    (tmp_path / "recipe.yaml").write_text(branchwise("init", "own boxes.xlsx", cwd=tmp_path).stdout)
    settings = [f"backbone={backbone}", "train.steps=2", "train.workers=1"]
    model = json.loads(branchwise("run", tmp_path / "recipe.yaml", *settings, "--json").stdout)["model"]
    assert model == "models:/own-boxes/1"

    (tmp_path / "new.csv").write_text("id;text\n" + "".join(f"{n:05};a box {n}\n" for n in range(12_000)))
    out = tmp_path / "scores"
    arguments = [
        "score",
        model,
        str(tmp_path / "new.csv"),
        "--out",
        str(out),
        "--rows-per-file",
        "100",
        "--json",
    ]
    with subprocess.Popen([*COMMAND, *arguments, "--actors", "2"], stderr=subprocess.DEVNULL) as job:
        while len(list(out.glob("*.parquet"))) < 50:
            assert job.poll() is None
            time.sleep(0.01)
        started = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert not (out / "_SUCCESS").exists()

    result = json.loads(branchwise(*arguments).stdout)
    assert 5000 <= result["resumed"] < result["rows"] == 12_000
    table = pyarrow.parquet.read_table(out)
    assert table["id"].to_pylist() == [f"{n:05}" for n in range(12_000)]
    assert set(table["colour"].to_pylist()) <= set(COLOURS)
    assert (out / "_SUCCESS").exists()
    again = branchwise(*arguments)
    assert (json.loads(again.stdout)["resumed"], again.stderr) == (12_000, "")
