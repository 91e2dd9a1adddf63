"""What a scoring job asks of each row: a recipe of one source, from the user's or the model's own."""

from collections.abc import Sequence
from pathlib import Path

from branchwise.contract.schema import validated
from branchwise.errors import InputError, suggest
from branchwise.rows.recipe import choose_source
from branchwise.rows.source import Source
from branchwise_pipelines.ingest.options import open_questions, resolve_here
from branchwise_pipelines.ingest.sources import list_inputs
from branchwise_pipelines.recipe.load import anchored_function, apply_override
from branchwise_pipelines.recipe.schema import Recipe

_RECIPE_KEYS = {"name", "max_tokens", "too_long", "redact"}


def _one_source(recipe: Recipe, task: str | None) -> Source:
    tasks = list(dict.fromkeys(map(recipe.name_task, recipe.sources)))
    if task is not None and task not in tasks:
        raise InputError(f"There is no task {task!r}. {suggest(task, tasks)}")
    if task is None and len(tasks) > 1 and tasks[0] != recipe.name:
        raise InputError(f"Say whose questions to ask with --task: {', '.join(tasks)}.")
    sources = [source for source in recipe.sources if recipe.name_task(source) == (task or tasks[0])]
    return choose_source(sources)


def _with_options(recipe: Recipe, source: Source, trained: Recipe | None) -> Source:
    """Returns the source with its open options listed: the model's own, or else the labelled files'."""
    source = source.model_copy(deep=True)
    for known in trained.sources if trained else ():
        for name in open_questions(source):
            asked = known.questions.get(name)
            if known.task == source.task and asked and asked.type == "choice":
                source.questions[name].criteria = asked.criteria
    if not open_questions(source):
        return source
    alone = recipe.model_copy(update={"sources": [source]})
    return resolve_here(alone, list_inputs(alone)).sources[0]


def keep_source_keys(recipe: Recipe, keys: set[str]) -> Recipe:
    """Returns a copy of the recipe whose sources have only those keys."""
    sources = [validated(Source, source.model_dump(include=keys)) for source in recipe.sources]
    return recipe.model_copy(update={"sources": sources})


def choose_questions(
    given: Recipe | None,
    trained: Recipe | None,
    task: str | None,
    overrides: Sequence[str],
    are_requests: bool,
) -> Recipe:
    source = Source(files={"train": ["requests"]})
    recipe = given or trained or Recipe(name="requests", sources=[source])
    if given or not are_requests:
        source = _with_options(recipe, _one_source(recipe, task), trained)
    source_keys = source.model_dump()
    recipe_keys = recipe.model_dump(include=_RECIPE_KEYS)
    for override in overrides:
        key = override.partition("=")[0].split(".")[0]
        apply_override(recipe_keys if key in _RECIPE_KEYS else source_keys, override)
    chosen = validated(Recipe, recipe_keys | {"sources": [source_keys]})

    source = chosen.sources[0]
    if source.function:
        # A checkpoint may come from anywhere, so the code that it names is never run unasked.
        if not (given or any(override.startswith("function=") for override in overrides)):
            raise InputError(
                f"The model's rows went through the function {source.function}. To run it, give --recipe or "
                "function=FILE.py:NAME. If these rows have been through it, give function=null."
            )
        source.function = anchored_function(source.function, Path())
    if not (source.questions or source.function or are_requests):
        raise InputError("The rows are not requests, and the model keeps no questions. Give --recipe.")
    if names := open_questions(source):
        raise InputError(f"List the options of {names[0]!r} in its `criteria`.")
    return chosen
