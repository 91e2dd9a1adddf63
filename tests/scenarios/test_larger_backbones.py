"""ZeRO-3 on pretrained backbones too large to load carelessly. `-s` shows the figures."""

import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from branchwise.artifacts.dataset import Dataset
from branchwise.formats.manifest import UNCALIBRATED
from branchwise.lifecycle.predictor import LocalPredictor
from branchwise.loading.resolve import fetch_model
from branchwise.quality.metrics import measure
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.train.data.records import TrainingRecords
from commands import COMMAND
from every_stage import curve, flat, weights

RECIPE = Path(__file__).parents[2] / "pipelines" / "recipes" / "banking77.yaml"
DATA = RECIPE.parents[3] / "shared" / "data"
GIB = 2**30

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not beside the checkout"),
]


def train(size, folder, *more):
    """The result, and the peak of memory that files do not back: in all, and in the largest process."""
    overrides = [f"data_root={DATA}", f"backbone=HuggingFaceTB/SmolLM2-{size}-Instruct", *more]
    command, log = (
        [*COMMAND, "train", RECIPE, *overrides, "train.workers=2", "train.zero=3", "--json"],
        folder / "log",
    )
    total = largest = 0
    with log.open("w") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
                sizes = [(usage := process.memory_info()).rss - usage.shared for process in processes]
                total, largest = max(total, sum(sizes)), max(largest, *sizes)
            time.sleep(1)
        assert driver.returncode == 0, log.read_text()
        result = json.load(driver.stdout)
    estimate = float(re.search(r"needs about ([\d.]+)", log.read_text())[1])
    print(
        f"{size}: peak {total / GIB:.1f} GiB, {largest / GIB:.1f} in a worker, estimated {estimate}; {result}"
    )
    assert "worker was lost" not in log.read_text()
    assert 0.7 < largest / GIB / estimate < 1.3
    return result, total, overrides


@pytest.mark.skipif(psutil.virtual_memory().total < 22 * GIB, reason="needs 24 GB of memory")
def test_the_largest_fits_in_24_gb_and_reloads_with_what_it_learned(tmp_path):
    result, peak, overrides = train("1.7B", tmp_path, "train.steps=3")
    assert peak < 24e9
    assert flat(weights(result["checkpoint"])["adapter"], "lora_B").count_nonzero() > 0
    records, _ = TrainingRecords(load_recipe(RECIPE, overrides), Dataset.at(result["dataset"]), []).sample(
        set()
    )
    predictions = LocalPredictor().predict(
        fetch_model(result["checkpoint"]), [("", record) for record in records]
    )
    assert measure(predictions, UNCALIBRATED)["nll"] == pytest.approx(result["validation_loss"], abs=1e-3)


def test_a_longer_run_lowers_the_validation_loss(tmp_path, mlflow):
    result, *_ = train(
        "360M", tmp_path, "train.steps=12", "train.validate_every=4", "train.validation_records=128"
    )
    first, *_, last = losses = list(curve(mlflow, result, "validation.loss").values())
    print("validation losses", losses)
    assert last < 0.9 * first
