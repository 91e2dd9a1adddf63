"""A run's promises: its recipe's and its parent's, as targets that `run` will fit."""

from collections.abc import Sequence
from itertools import chain

from branchwise.artifacts.dataset import Dataset
from branchwise.contract.costs import ActionPolicy
from branchwise.errors import error_prefix
from branchwise.quality.thresholds import bind_promises
from branchwise_pipelines.recipe.schema import Recipe

# So many records of a split are read to learn which questions it asks.
SAMPLED_RECORDS = 2000


def bind_recipe_promises(
    recipe: Recipe, policies: Sequence[ActionPolicy], dataset: Dataset
) -> list[ActionPolicy]:
    """Returns the policies with no thresholds, since a parent's say nothing of new weights."""
    is_removed = recipe.promises is None and "promises" in recipe.model_fields_set
    kept = [
        policy.with_promises([each.unfitted() for each in policy.promises if not each.is_implied])
        if policy.promises
        else policy
        for policy in policies
        if not (policy.promises and is_removed)
    ]
    if not recipe.promises:
        return kept
    records = list(chain(*(dataset.sample(split, SAMPLED_RECORDS) for split in ("train", "calibration"))))
    with error_prefix("promises"):
        return bind_promises(recipe.promises, records, kept, recipe.costs)[0]
