"""Storing a changed model: a folder in place, a version as its successor, and any other in a new folder."""

import logging
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from branchwise.artifacts import weights
from branchwise.artifacts.checkpoint import NGRAMS, TOPICS
from branchwise.artifacts.ref import FolderRef, VersionRef
from branchwise.contract.records import SourcedRecords
from branchwise.decision.guard import Guard
from branchwise.errors import error_prefix
from branchwise.formats.manifest import MANIFEST, Manifest
from branchwise.lifecycle.records import as_lines, gate_records, unseen
from branchwise.loading.guard import save_guard
from branchwise.loading.resolve import ResolvedModel
from branchwise.storage import checksums
from branchwise.storage.copies import copy_tree
from branchwise.storage.home import home, link_tree
from branchwise.storage.location import is_uri, storage
from branchwise.storage.scratch import scratch_folder

logger = logging.getLogger(__name__)


def write_revision(folder: Path, manifest: Manifest, guard: Guard | None = None) -> None:
    """Changes a checkpoint in place, and its checksums. Files are replaced, since a link may share them.

    The other files keep the checksums that they had, so a damaged one stays known.
    """
    with error_prefix(f"{folder} is damaged"):
        listed = checksums.read_listed(folder)
    written = [MANIFEST]
    if guard:
        save_guard(guard, folder)
        written += [NGRAMS] if guard.prototypes is None else [NGRAMS, TOPICS]
    manifest.write(folder)
    names = written if listed else checksums.list_names(folder)
    checksums.write(folder, (listed or {}) | {name: checksums.hash_file(folder / name) for name in names})


def read_metrics(model: ResolvedModel) -> dict[str, float]:
    """Returns the figures that the registry keeps of the model, if it is a version."""
    if not isinstance(model.ref, VersionRef):
        return {}
    from branchwise.registry.versions import Registry

    return Registry().resolve(model.uri).metrics


def store(
    model: ResolvedModel, change: str, metrics: Mapping[str, float], fitted_on: SourcedRecords = ()
) -> str:
    """Stores the model with its changed manifest, and returns the name that it then has."""
    if isinstance(model.ref, VersionRef):
        return _register_successor(model, change, metrics, fitted_on)
    if model.checkpoint and isinstance(model.ref, FolderRef) and not is_uri(model.uri):
        write_revision(model.checkpoint.folder, model.manifest, model.unsaved_guard)
        return model.uri
    return write_new_folder(model)


def write_new_folder(model: ResolvedModel) -> str:
    name = re.sub(r"[^\w-]", "_", model.manifest.name)  # anyone may have written the manifest
    location = storage() / "checkpoints" / f"{name}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
    with location.written() as scratch:
        if model.checkpoint:
            checksums.checked(model.checkpoint.folder, model.uri)
            copy_tree(model.checkpoint.folder, scratch)
        else:
            weights.save(model.load(), model.manifest, [], scratch)
        write_revision(scratch, model.manifest, model.unsaved_guard)
    return str(location)


def _register_successor(
    model: ResolvedModel, change: str, metrics: Mapping[str, float], fitted_on: SourcedRecords
) -> str:
    """Registers the model's checkpoint and manifest as a child of the version that its `ref` names.

    `change` says how it differs, for the name of its run.
    """
    from branchwise.registry.versions import VALIDATION, Registry

    assert model.checkpoint
    registry = Registry()
    lineage = model.manifest.lineage.model_copy(update={"parent": model.uri})
    manifest = model.manifest.model_copy(update={"lineage": lineage})
    stored = gate_records(model)
    # Cross-validated records fit and judge alike, as they did in the run.
    fair = unseen(stored, {record.state_hash() for _, record in fitted_on} - model.trained_states())
    if len(fair) < len(stored):
        logger.warning(
            "Warning: %d of these are validation records, which the gate will no longer use.",
            len(stored) - len(fair),
        )
    with (
        scratch_folder(home()) as folder,
        registry.run(manifest.name, about=f"{model.name}, {change}") as run,
    ):
        link_tree(model.checkpoint.folder, folder)
        write_revision(folder, manifest, model.unsaved_guard)
        run.log_metrics({"temperature": manifest.temperatures.temperature, **metrics})
        uri = registry.register(folder, run, metrics, {VALIDATION: as_lines(fair)}).uri
    logger.info("No alias has moved. To serve the new version: branchwise models promote %s", uri)
    return uri
