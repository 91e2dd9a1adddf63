"""The model that a recipe describes: a new one, or the one that it starts from."""

from branchwise.artifacts.backbones import describe_backbone
from branchwise.errors import InputError
from branchwise.lifecycle.resolve import ResolvedModel, fetch_model
from branchwise.model.spec import ModelSpec, Readouts
from branchwise.model.tokenizer import SafeTokenizer
from branchwise_pipelines.recipe.schema import Recipe


def describe_model(recipe: Recipe, parent: ResolvedModel | None = None) -> tuple[ModelSpec, SafeTokenizer]:
    """`parent` is `start_from`, where the caller has fetched it already."""
    if recipe.start_from:
        return _continued(recipe, parent or fetch_model(recipe.start_from))
    readouts = Readouts(**recipe.readouts.model_dump(exclude={"set_attention"}))
    spec, tokenizer = describe_backbone(recipe.backbone, readouts, recipe.schema_first_from)
    spec.set_attention = readouts.choice == "leaf" and recipe.readouts.set_attention
    spec.canonical_order = recipe.canonical_order
    return spec, tokenizer


def _continued(recipe: Recipe, parent: ResolvedModel) -> tuple[ModelSpec, SafeTokenizer]:
    """Its weights were trained for its own backbone and layout, so the recipe may only repeat those."""
    assert parent.checkpoint
    spec = parent.manifest.spec.model_copy(deep=True)
    wanted = recipe.model_dump(include={"backbone", "schema_first_from"}, exclude_unset=True)
    wanted |= recipe.readouts.model_dump(exclude_unset=True)
    pinned = f"{spec.backbone.name}@{spec.backbone.revision}"
    if wanted.get("backbone") == pinned:
        del wanted["backbone"]
    # It starts at zero, so it can be added.
    spec.set_attention |= spec.readouts.choice == "leaf" and wanted.get("set_attention", False)
    if "canonical_order" in recipe.model_fields_set:
        spec.canonical_order = recipe.canonical_order
    found = {"backbone": spec.backbone.name, "schema_first_from": spec.schema_first_from}
    found |= spec.readouts.model_dump() | {"set_attention": spec.set_attention}
    for key, value in wanted.items():
        if value != found[key]:
            raise InputError(
                f"The recipe's `{key}` is {value}, and {parent.uri} was trained with {found[key]}. Leave "
                "the key out, or leave out `start_from`."
            )
    return spec, parent.checkpoint.tokenizer()
