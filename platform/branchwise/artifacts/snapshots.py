"""Copies of the hub's backbones in the storage, for nodes that have no route to the hub."""

import os
from collections.abc import Collection
from pathlib import Path

from branchwise.artifacts.hub import TOKENIZER_FILES
from branchwise.model.spec import Backbone
from branchwise.storage import checksums
from branchwise.storage.location import STORAGE_VARIABLE, Location, storage

WEIGHTS = (".safetensors",)
DEFAULT_REVISION = "main"


def _locate(backbone: Backbone) -> Location:
    assert backbone.revision
    return storage() / "backbones" / backbone.name / backbone.revision


def _label(name: str, revision: str) -> Location:
    """Returns the file that holds the commit that a branch or a tag stood for."""
    return storage() / "backbones" / name / f"refs/{revision}"


def find_commit(name: str, revision: str | None) -> str | None:
    if not os.environ.get(STORAGE_VARIABLE):
        return None
    label = _label(name, revision or DEFAULT_REVISION)
    return label.read_bytes().decode() if label.is_file() else None


def find_copy(backbone: Backbone, with_weights: bool) -> Path | None:
    """Returns this machine's copy of the backbone's snapshot, or None if there is no snapshot."""
    if not (os.environ.get(STORAGE_VARIABLE) and backbone.revision):
        return None
    location = _locate(backbone)
    without = () if with_weights else WEIGHTS
    if location.copy_here(without) or location.is_whole():
        return location.download(without, never_changes=True)
    return None


def find_copy_with_any(backbone: Backbone, names: Collection[str]) -> Path | None:
    """Returns a copy of the snapshot that has one of those files, which the storage may have gained since."""
    folder = find_copy(backbone, with_weights=True)
    if folder and not any((folder / name).is_file() for name in names):
        return _locate(backbone).download()
    return folder


def latest_copy(backbone: Backbone) -> Path:
    """Returns a copy of the snapshot as the storage has it now, without the weights."""
    return _locate(backbone).download(WEIGHTS)


def complete(backbone: Backbone, folder: Path) -> None:
    """Gives a snapshot those of the tokenizer's files in `folder` that it lacks."""
    files = {name: folder / name for name in TOKENIZER_FILES if (folder / name).is_file()}
    _locate(backbone).add(files)


def save(backbone: Backbone, asked_for: str | None, folder: Path) -> Location:
    assert backbone.revision
    location = _locate(backbone)
    if location.is_whole():
        location.add({name: folder / name for name in checksums.list_names(folder)})
    else:
        sums = checksums.hash_folder(folder)
        location.upload({name: folder / name for name in sums}, sums)
    for revision in {asked_for or DEFAULT_REVISION, backbone.revision}:
        _label(backbone.name, revision).write_bytes(backbone.revision.encode())
    return location
