"""A new checkpoint's guard. Its topics need the model's vectors, so calibration finishes those."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args

from branchwise.artifacts.checkpoint import TOPIC_ENCODER, Checkpoint
from branchwise.contract.guesses import OUT_OF_SCOPE_NAMES
from branchwise.contract.requests import Choice
from branchwise.contract.trained import loosely
from branchwise.decision.guard import Guard
from branchwise.errors import InputError, suggest
from branchwise.formats.manifest import GuardWarning, Manifest, TopicProfile
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.loading.topics import bundle_encoder
from branchwise.model.spec import ModelSpec
from branchwise.storage.copies import copy_tree
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.train.run_folder import Setup

MAX_TRAINED = 200_000
MAX_HELD_OUT = 20_000

logger = logging.getLogger(__name__)


def out_of_scope_options(recipe: Recipe, spec: ModelSpec) -> list[str]:
    choices = (known.question for known in spec.questions or () if isinstance(known.question, Choice))
    options = list(dict.fromkeys(option for question in choices for option in question.outcomes))
    named = {loosely(name): name for name in recipe.off_topic.options or ()}
    for key in named.keys() - set(map(loosely, options)):
        raise InputError(f"off_topic.options: no Choice has {named[key]!r}. {suggest(named[key], options)}")
    return [option for option in options if loosely(option) in (named or OUT_OF_SCOPE_NAMES)]


def write_guard(recipe: Recipe, setup: Setup, checkpoint: Path) -> None:
    """Fits the guard to the checkpoint's own states, and to all that its parent's knew."""
    dataset = setup.fetch_dataset()
    parent_files = setup.fetch_parent()
    parent = fetch_model(parent_files.folder) if parent_files else None
    guard = Guard.fit(
        dataset.sample("train", MAX_TRAINED),
        list(dataset.sample("calibration", MAX_HELD_OUT)),
        parent.guard if parent else None,
    )
    if recipe.guard is not None:
        guard.profile.silenced = [kind for kind in get_args(GuardWarning) if kind not in recipe.guard]
    manifest = Manifest.read(checkpoint)
    guard.profile.topics = None
    if "off_topic" not in guard.profile.silenced:
        guard.profile.topics = _topics(recipe, manifest.spec, parent, checkpoint)
    if not guard.profile.topics:
        guard = replace(guard, prototypes=None)
    write_revision(checkpoint, manifest.model_copy(update={"profile": guard.profile}), guard)
    Checkpoint(checkpoint).match_modes()


def _topics(
    recipe: Recipe, spec: ModelSpec, parent: ResolvedModel | None, checkpoint: Path
) -> TopicProfile | None:
    """Returns the settings, and puts the encoder that reads topics in the checkpoint if one is needed."""
    earlier = parent.manifest.topics if parent else None
    if parent and parent.manifest.lineage.dataset and not (earlier or recipe.replay):
        # It would flag every topic that only the parent trained on.
        logger.info("Its start knows no topics, so without `replay` it gives no `off_topic` warnings.")
        return None
    topics = TopicProfile(
        share=recipe.off_topic.share,
        has_encoder=spec.layout != "apart",
        out_of_scope=out_of_scope_options(recipe, spec),
    )
    if earlier:
        topics.out_of_scope = list(dict.fromkeys([*topics.out_of_scope, *earlier.out_of_scope]))
        if "share" not in recipe.off_topic.model_fields_set:
            topics.share = earlier.share
    if not topics.has_encoder:
        return topics
    if parent and parent.checkpoint and earlier:  # the parent's prototypes fit no other encoder
        copy_tree(parent.checkpoint.folder / TOPIC_ENCODER, checkpoint / TOPIC_ENCODER)
        return topics
    try:
        bundle_encoder(recipe.off_topic.encoder, checkpoint)
    except InputError as error:
        shutil.rmtree(checkpoint / TOPIC_ENCODER, ignore_errors=True)
        logger.warning("Warning: it gives no `off_topic` warnings. %s Set off_topic.encoder.", error)
        return None
    return topics
