"""A starter recipe's splits, in a run that cannot be cross-validated."""

import pytest

from branchwise.artifacts.backbones import describe_backbone
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.tables.starter.held_out import choose_splits


@pytest.mark.parametrize("rows", [300, 3000, 10_000, 100_000])
@pytest.mark.parametrize(
    "change", [{"train": {"stages": [{"tune": "head"}, {"tune": "full"}]}}, {"train": {"tune": "lora"}}]
)
def test_tuning_the_backbone_leaves_no_split_empty(backbone_of, rows, change):
    splits, _ = choose_splits(rows, None, has_test=False, is_exact=True)
    recipe = Recipe.model_validate(
        {"name": "n", "sources": [{"files": "t.jsonl"}], "splits": splits} | change
    )
    spec, _ = describe_backbone(str(backbone_of("bert")))
    settled = recipe.for_model(spec)
    assert min(settled.splits.validation, settled.splits.calibration, settled.splits.test) > 0
    assert settled.for_model(spec) == settled
