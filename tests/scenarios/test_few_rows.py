"""Sixty rows, none held out, go from a recipe to a champion and its successors."""

from pathlib import Path

import pytest

from branchwise import InputError
from branchwise.artifacts.dataset import Dataset
from branchwise.lifecycle.calibrate import calibrate
from branchwise.lifecycle.policy import load_policy
from branchwise.lifecycle.promote import Gate
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.optimize.roles import assign_roles
from branchwise_pipelines.optimize.search import optimize
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_pipelines.run import run_recipe
from toy_task import boxes, write_pile

pytestmark = pytest.mark.slow


def test_a_version_with_no_held_out_rows_is_judged_promoted_and_succeeded(cluster, backbone_of, tmp_path):
    encoder = backbone_of("bert")
    splits = {"validation": 0, "calibration": 0, "test": 0, "cross_validate": True}
    keys = {"name": "sixty", "splits": splits, "baseline": str(encoder), "promote_to": "champion"}
    result = run_recipe(load_recipe(write_pile(tmp_path, encoder, boxes(60).items(), **keys)))
    assert Dataset.at(result.dataset).manifest().counts["train"] == result.questions == 60
    assert (result.cross_validated, result.failed_rules, result.promoted) == (True, [], True)
    assert result.bag_of_words.questions == result.frozen_encoder.questions == 60
    assert result.bag_of_words.accuracy > 0.8
    page = Path(result.report).read_text()
    assert "cross-validated" in page and "Bag of words" in page

    verdict = Gate(load_policy()).promote(calibrate(result.model, result.dataset).model)
    assert (verdict.champion, verdict.cross_validated, verdict.promoted) == (result.model, True, True)
    assert "Bag of words" in Path(verdict.report).read_text()

    roles = assign_roles(result.dataset, fetch_model(result.model))
    assert (roles.is_cross_validated, len(roles.held_out), roles.distillation) == (True, 60, [])
    with pytest.raises(InputError, match="cannot judge fewer layers"):
        optimize(result.model, result.dataset, 0.5, [1], 0)
