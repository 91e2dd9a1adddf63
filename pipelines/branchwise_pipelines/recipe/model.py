"""The model that a recipe describes: a new one, or the one that it starts from."""

from branchwise.artifacts.backbones import describe_backbone, load_config, with_layers
from branchwise.artifacts.dataset import Dataset
from branchwise.errors import InputError, error_prefix
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.model.columns import find_columns
from branchwise.model.family import get_traits
from branchwise.model.spec import BlendSpec, EncoderTemplate, ModelSpec, Readouts
from branchwise.model.tokenizer import SafeTokenizer
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.training import Stage

SAMPLED_STATES = 2000


def describe_model(recipe: Recipe, parent: ResolvedModel | None = None) -> tuple[ModelSpec, SafeTokenizer]:
    """Returns the spec and the tokenizer. `parent` is `start_from`, if the caller has fetched it."""
    tuned = None
    if recipe.start_from:
        parent = parent or fetch_model(recipe.start_from)
        tuned = parent.tuned_backbone()
        spec, tokenizer = _describe_continued(recipe, parent)
    else:
        spec, tokenizer = _describe_new(recipe)
    is_given = "redact" in recipe.model_fields_set
    spec.redact = dict(parent.redaction if parent and not is_given else recipe.redact)
    if recipe.layers:
        with error_prefix("layers"):
            spec = with_layers(spec, recipe.layers, tuned)
    return spec, tokenizer


def describe_blend(
    recipe: Recipe, spec: ModelSpec, dataset: Dataset, parent: ResolvedModel | None
) -> BlendSpec | None:
    """Returns what the trained questions are to read beside the last layer. `spec` must list them."""
    inherited = parent.manifest.spec.blend if parent else None
    if recipe.train.find_blend_stage() is None or not get_traits(spec).embeds_states:
        return inherited
    if not Stage(tune="head").is_solved_exactly(spec):
        return inherited
    columns = find_columns([record.state for record in dataset.sample("train", SAMPLED_STATES)])
    if parent:  # its questions go on reading each key as they learned to
        known = parent.manifest.spec.key_order
        columns = {key: column for key, column in columns.items() if known is not None and key not in known}
    if inherited:
        return BlendSpec(layers=inherited.layers, columns=columns | inherited.columns)
    depth = load_config(spec, parent.tuned_backbone() if parent else None).num_hidden_layers
    return BlendSpec(layers=sorted({0, depth // 3, 2 * depth // 3}), columns=columns)


def _describe_new(recipe: Recipe) -> tuple[ModelSpec, SafeTokenizer]:
    readouts = Readouts(**recipe.readouts.model_dump(exclude={"set_attention"}))
    spec, tokenizer = describe_backbone(recipe.backbone, readouts, recipe.schema_first_from, recipe.layout)
    spec.set_attention = spec.readouts.choice == "leaf" and recipe.readouts.set_attention
    spec.canonical_order = recipe.canonical_order
    if isinstance(spec.template, EncoderTemplate) and spec.template.pair:
        spec.template.pair.reads_instructions = True
    if recipe.prefixes:
        if not (isinstance(spec.template, EncoderTemplate) and get_traits(spec).embeds_states):
            raise InputError("`prefixes` is for an encoder in the `apart` layout. Leave it out.")
        spec.template.state_prefix = recipe.prefixes.state
        spec.template.option_prefix = recipe.prefixes.option
    return spec, tokenizer


def _describe_continued(recipe: Recipe, parent: ResolvedModel) -> tuple[ModelSpec, SafeTokenizer]:
    """Describes the parent. Its weights fit only its backbone and layout, so a recipe must keep those."""
    assert parent.checkpoint
    spec = parent.manifest.spec.model_copy(deep=True)
    if get_traits(spec).takes_probes:
        spec.probes = spec.probes or []
    wanted = recipe.model_dump(include={"backbone", "layout"}, exclude_unset=True, exclude_none=True)
    if recipe.prefixes:
        wanted["prefixes"] = [recipe.prefixes.state, recipe.prefixes.option]
    if get_traits(spec).has_readouts:
        wanted |= recipe.model_dump(include={"schema_first_from"}, exclude_unset=True)
        wanted |= recipe.readouts.model_dump(exclude_unset=True)
    if wanted.get("backbone") == spec.backbone.pinned_name:
        del wanted["backbone"]
    # Set attention starts at zero, so it can be added.
    spec.set_attention |= spec.readouts.choice == "leaf" and wanted.get("set_attention", False)
    if "canonical_order" in recipe.model_fields_set:
        spec.canonical_order = recipe.canonical_order
    trained = {
        "backbone": spec.backbone.name,
        "layout": getattr(spec.template, "layout", "none, being a causal model"),
        "prefixes": [getattr(spec.template, f"{part}_prefix", "") for part in ("state", "option")],
        "schema_first_from": spec.schema_first_from,
        **spec.readouts.model_dump(),
        "set_attention": spec.set_attention,
    }
    for key, value in wanted.items():
        if value != trained[key]:
            raise InputError(
                f"The recipe's `{key}` is {value}, and {parent.uri} was trained with {trained[key]}. Leave "
                "the key out, or leave out `start_from`."
            )
    return spec, parent.checkpoint.tokenizer()
