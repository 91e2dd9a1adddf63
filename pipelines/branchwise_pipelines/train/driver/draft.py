"""From a run's last weights to its checkpoint, which is written once, when its manifest is final."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from branchwise.artifacts.checkpoint import REVIEWED, TOPIC_ENCODER, Checkpoint
from branchwise.artifacts.dataset import Dataset
from branchwise.artifacts.ref import FolderRef
from branchwise.artifacts.weights import save_hashes
from branchwise.contract.guesses import OUT_OF_SCOPE_NAMES
from branchwise.contract.requests import Choice
from branchwise.contract.taxonomy import Taxonomy
from branchwise.contract.trained import loosely
from branchwise.decision.guard import Guard
from branchwise.errors import BranchwiseError, InputError, suggest
from branchwise.formats.manifest import GuardWarning, Manifest, TopicProfile
from branchwise.lifecycle.held_out import is_set_aside
from branchwise.lifecycle.revisions import write_revision
from branchwise.loading.resolve import ResolvedModel, fetch_model
from branchwise.loading.topics import bundle_encoder
from branchwise.model.family import get_traits
from branchwise.model.spec import ModelSpec
from branchwise.storage.copies import copy_tree
from branchwise.storage.home import home
from branchwise.storage.location import Location
from branchwise.storage.scratch import scratch_folder
from branchwise_pipelines.recipe.schema import Recipe
from branchwise_pipelines.recipe.stored import write_trained_recipe
from branchwise_pipelines.train.run_folder import RunFolder, Setup

MAX_TRAINED = 200_000
MAX_HELD_OUT = 20_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A model that has been trained. Any node can open it."""

    out: Location
    """Where its checkpoint goes."""
    parts: list[Location]
    """The folders that hold its files, the weights first. Only `out`, if the run has ended before."""
    guard: Guard | None = None

    @contextmanager
    def opened(self) -> Iterator[ResolvedModel]:
        files = {file.name: file.resolve() for part in self.parts for file in part.download().iterdir()}
        with scratch_folder(home()) as scratch:
            for name, file in files.items():
                (scratch / name).symlink_to(file)
            model = replace(fetch_model(scratch), ref=FolderRef(str(self.out)))
            yield model.with_guard(self.guard) if self.guard else model

    def publish(self, fitted: ResolvedModel | None = None) -> Location:
        """Writes the checkpoint, uncalibrated unless given the fitted model, and returns where it is."""
        folder = self.parts[0].download()
        stored = Manifest.read(folder)
        guard = fitted.unsaved_guard if fitted else self.guard
        kept = {"spec": stored.spec, "profile": guard.profile if guard else stored.profile}
        manifest = (fitted.manifest if fitted else stored).model_copy(update=kept)
        out = self.out
        if self.parts == [out]:  # a repeated run, or `run --resume` after `train`
            if manifest == stored:
                return out
            if out.is_path:
                write_revision(folder, manifest, guard)
                return out
            out = out.parent / f"{out.name}-calibrated"  # a store cannot change a folder in one step
        if not out.is_whole():
            with out.written() as scratch:
                for part in self.parts:
                    copy_tree(part.download(), scratch)
                write_revision(scratch, manifest, guard)
                Checkpoint(scratch).match_modes()
        for part in self.parts:
            if part != self.out:
                part.remove()
        return out


def create_draft(recipe: Recipe, folder: RunFolder) -> Draft:
    """Gathers what joins the weights in a checkpoint. The run's stages must be over."""
    setup = folder.setup()
    out = folder.checkpoint(recipe.name)
    if out.is_whole():
        return Draft(out, [out])
    weights = folder.weights(folder.progress().finished[-1])
    if not weights.is_whole():
        raise BranchwiseError(f"The run has ended, and its checkpoint is no longer at {out}.")
    data = Dataset.at(setup.dataset).manifest()
    with folder.extras.written() as scratch:
        write_trained_recipe(
            recipe, data, scratch, setup.fetch_parent(), Taxonomy(setup.manifest.spec.questions)
        )
        if data.reviewed:
            save_hashes(data.reviewed, scratch / REVIEWED)
        guard = _create_guard(recipe, setup, scratch)
    return Draft(out, [weights, folder.extras], guard)


def out_of_scope_options(recipe: Recipe, spec: ModelSpec) -> list[str]:
    choices = (known.question for known in spec.questions or () if isinstance(known.question, Choice))
    options = list(dict.fromkeys(option for question in choices for option in question.outcomes))
    named = {loosely(name): name for name in recipe.off_topic.options or ()}
    if unknown := named.keys() - set(map(loosely, options)):
        name = named[min(unknown)]
        raise InputError(f"off_topic.options: no Choice has {name!r}. {suggest(name, options)}")
    return [option for option in options if loosely(option) in (named or OUT_OF_SCOPE_NAMES)]


def _create_guard(recipe: Recipe, setup: Setup, checkpoint: Path) -> Guard:
    """Fits the guard to the checkpoint's own states, and all that its parent's knew. `fit_topics` ends it."""
    dataset = setup.fetch_dataset()
    parent = fetch_model(files.folder) if (files := setup.fetch_parent()) else None
    held_out = dataset.sample("calibration", MAX_HELD_OUT)
    guard = Guard.fit(
        dataset.sample("train", MAX_TRAINED),
        # To the guard, the promises' rows must be as new as traffic is.
        [record for record in held_out if not (setup.manifest.promises and is_set_aside(record))],
        parent.guard if parent else None,
    )
    if recipe.guard is not None:
        guard.profile.silenced = [kind for kind in get_args(GuardWarning) if kind not in recipe.guard]
    guard.profile.topics = None
    if "off_topic" not in guard.profile.silenced:
        guard.profile.topics = _choose_topics(recipe, setup.manifest.spec, parent, checkpoint)
    return guard if guard.profile.topics else replace(guard, prototypes=None)


def _choose_topics(
    recipe: Recipe, spec: ModelSpec, parent: ResolvedModel | None, checkpoint: Path
) -> TopicProfile | None:
    """Returns the target, and puts the encoder that reads topics in the checkpoint if one is needed."""
    earlier = parent.manifest.topics if parent else None
    if parent and parent.manifest.lineage.dataset and not (earlier or recipe.replay):
        # It would flag every topic that only the parent trained on.
        logger.info("Its start knows no topics, so without `replay` it gives no `off_topic` warnings.")
        return None
    topics = TopicProfile(
        share=recipe.off_topic.share,
        has_encoder=not get_traits(spec).embeds_states,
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
