"""The new model that a recipe describes."""

from branchwise.model.backbone import describe_backbone
from branchwise.model.spec import ModelSpec, Readouts
from branchwise.model.tokens import TextEncoder
from branchwise_pipelines.recipe import Recipe


def describe_model(recipe: Recipe) -> tuple[ModelSpec, TextEncoder]:
    return describe_backbone(
        recipe.backbone, Readouts(**recipe.readouts.model_dump()), recipe.schema_first_from
    )
