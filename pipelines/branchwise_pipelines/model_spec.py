"""The model that a recipe describes: a new one, or the one that it starts from."""

from branchwise.errors import InputError
from branchwise.locate import Located, locate
from branchwise.model.backbone import describe_backbone
from branchwise.model.files import load_encoder
from branchwise.model.spec import ModelSpec, Readouts
from branchwise.model.tokens import TextEncoder
from branchwise_pipelines.recipe import Recipe


def describe_model(recipe: Recipe, parent: Located | None = None) -> tuple[ModelSpec, TextEncoder]:
    """`parent` is `start_from`, where the caller has located it already."""
    if recipe.start_from:
        return _continued(recipe, parent or locate(recipe.start_from))
    readouts = Readouts(**recipe.readouts.model_dump(exclude={"set_attention"}))
    spec, encoder = describe_backbone(recipe.backbone, readouts, recipe.schema_first_from)
    spec.set_attention = readouts.choice == "leaf" and recipe.readouts.set_attention
    spec.canonical_order = recipe.canonical_order
    return spec, encoder


def _continued(recipe: Recipe, parent: Located) -> tuple[ModelSpec, TextEncoder]:
    """Its weights were trained for its own backbone and layout, so the recipe may only repeat those."""
    assert parent.folder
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
    return spec, load_encoder(parent.folder)
