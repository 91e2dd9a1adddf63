"""Neither the number of workers, the ZeRO stage, the packs nor a lost worker changes what is learned."""

from functools import cache
from pathlib import Path

import pytest
from safetensors.torch import load_file

from branchwise import BranchwiseError, InputError
from branchwise.formats.manifest import Manifest
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import train_recipe
from every_stage import STEPS, assert_same_weights, curve, flat, weights, write_recipe
from pinning import assert_pinned_json, pinned

ALONE = ("train.workers=1", "train.zero=0")
# With one record to a pack and three to a step, one worker also has to run filler.
TWO = ("train.workers=2", "train.pack_tokens=1", "train.checkpoint_every=1")
ZERO_3 = (*TWO, "train.zero=3", "train.gradient_checkpointing=true")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def path(cluster, backbone, tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("stages"), backbone)


@pytest.fixture(scope="module")
def run(path):
    return cache(lambda *overrides: train_recipe(load_recipe(path, overrides)).dump())


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((*TWO, "train.zero=1"), marks=slow),
        pytest.param(("train.workers=2", "train.zero=2"), marks=slow),
        ZERO_3,
        pytest.param((*TWO, "train.zero=0"), marks=slow),
        pytest.param((*TWO, "train.zero=2", "train.offload=optimizer"), marks=slow),
        pytest.param((*TWO, "train.zero=3", "train.offload=all"), marks=slow),
    ],
    ids=" ".join,
)
def test_two_workers_take_the_steps_of_one(run, mlflow, backbone, overrides):
    one, two = run(*ALONE), run(*overrides)
    norms = curve(mlflow, one, "train.gradient_norm")
    assert len(norms) == STEPS
    assert curve(mlflow, two, "train.gradient_norm") == pytest.approx(norms, rel=1e-4)

    expected, found = weights(one["checkpoint"]), weights(two["checkpoint"])
    # These start at zero, and the backbone at its own weights.
    for part, name in (("adapter", "lora_B"), ("head", "query.weight"), ("head", "shift"), ("backbone", "")):
        start = flat(load_file(backbone / "model.safetensors")) if part == "backbone" else 0
        moved = (flat(expected[part], name) - start).norm()
        assert (flat(found[part], name) - flat(expected[part], name)).norm() < 0.01 * moved


def test_the_loss_curve_is_the_pinned_one(run, mlflow):
    result = run(*ALONE)
    metrics_logger = {
        name: list(curve(mlflow, result, name).values()) for name in ("train.loss", "train.gradient_norm")
    }
    for name, expected in pinned("curves", metrics_logger).items():
        assert metrics_logger[name] == pytest.approx(expected, rel=1e-3)
    assert_pinned_json("train", result)


@slow
def test_bf16_follows_fp32(run, mlflow):
    exact, rounded = run(*ALONE), run("train.workers=2", "train.zero=2", "train.precision=bf16")
    # Not the last stage: its reward moves in steps, so rounding sends the two runs different ways.
    losses, others = ([*curve(mlflow, result, "train.loss").values()][:-8] for result in (exact, rounded))
    assert losses != others == pytest.approx(losses, abs=0.06)


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_the_run_ends_at_the_same_weights(run, path, mlflow, caplog):
    whole = run(*ZERO_3)
    (path.parent / "die.order").touch()
    broken = train_recipe(load_recipe(path, ZERO_3)).dump()
    (restart,) = [record for record in caplog.records if "worker was lost" in record.message]
    assert STEPS - 8 < restart.args[0] < STEPS
    assert_same_weights(broken["checkpoint"], whole["checkpoint"])
    assert curve(mlflow, broken, "train.loss") == curve(mlflow, whole, "train.loss")
    assert broken["steps"] == Manifest.read(Path(broken["checkpoint"])).lineage.steps == STEPS


@slow
def test_when_restarts_run_out_the_error_says_how_to_go_on(run, path):
    overrides = (*TWO, "train.zero=0")
    (path.parent / "die.order").touch()
    with pytest.raises(BranchwiseError, match="go on with --resume") as failure:
        train_recipe(load_recipe(path, [*overrides, "train.restarts=0"]))
    resumed = train_recipe(load_recipe(path, overrides), str(failure.value).split()[-1]).dump()
    assert_same_weights(resumed["checkpoint"], run(*overrides)["checkpoint"])


def test_resuming_a_finished_run_gives_its_result_again(run, path):
    assert train_recipe(load_recipe(path, ALONE), run(*ALONE)["run_id"]).dump() == run(*ALONE)


@pytest.mark.parametrize(
    ("change", "message"), [("seed=1", "seed was 0, not 1"), ("train.workers=2", "workers was 1, not 2")]
)
def test_a_run_is_not_resumed_under_another_recipe(run, path, change, message):
    with pytest.raises(InputError, match=message):
        train_recipe(load_recipe(path, [*ALONE, change]), run(*ALONE)["run_id"])


@pytest.mark.parametrize("run_id", ["nope", "", "../runs"])
def test_an_unknown_run_is_a_clear_error(path, run_id):
    with pytest.raises(InputError, match="There is no run"):
        train_recipe(load_recipe(path), run_id)
