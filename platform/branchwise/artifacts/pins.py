"""Pinning a folder by its content, as a commit pins a repository on the hub."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from branchwise.artifacts.hub import TOKENIZER_FILES
from branchwise.model.family import FAMILIES
from branchwise.storage import checksums
from branchwise.storage.location import Location

# Only what loading reads, so that a note, a log or a trainer's own checkpoints may come and go.
_BACKBONE_FILES = {
    *(CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, ADAPTER_CONFIG_NAME, "vocab.txt", *TOKENIZER_FILES),
    *(name for family in FAMILIES for name in family.extra_files),
}
_MODEL_SUFFIXES = (".safetensors", ".pt", ".json", ".jinja", ".model", "vocab.txt", "merges.txt")


@lru_cache(4096)
def _hash_once(path: Path, stamp: tuple[int, ...]) -> str:
    return checksums.hash_file(path)


def _hash(path: Path) -> str:
    stat = path.stat()  # no program can set a file's ctime back
    return _hash_once(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def _hash_all(folder: Path, names: Iterable[str]) -> dict[str, str]:
    present = sorted(name for name in names if (folder / name).is_file() and "/." not in f"/{name}")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return dict(zip(present, threads.map(_hash, (folder / name for name in present)), strict=True))


def _select(names: Iterable[str]) -> list[str]:
    weights = (name for name in names if name.endswith(".safetensors") and "/" not in name)
    return sorted({*_BACKBONE_FILES, *(name for name in weights if not name.startswith("."))})


def pin_backbone(location: Location) -> dict[str, str]:
    """A store's folder usually lists its checksums, and then the driver downloads no weights."""
    if location.is_path or not (listed := location.file_sums()):
        return hash_backbone(location.download())
    return {name: listed[name] for name in _select(listed) if name in listed}


def hash_backbone(folder: Path, without: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the SHA-256 of each file that a backbone is loaded from, less names that end in `without`."""
    names = _select(path.name for path in folder.glob("*"))
    return _hash_all(folder, (name for name in names if not name.endswith(without)))


def hash_model(folder: Path) -> dict[str, str]:
    """Returns the same for a checkpoint, our own or a published one."""
    return _hash_all(
        folder, (name for name in checksums.list_names(folder) if name.endswith(_MODEL_SUFFIXES))
    )


def find_change(pinned: Mapping[str, str], folder: Path, without: tuple[str, ...] = ()) -> str | None:
    """Returns the first way in which a backbone's folder differs from its pin, or None."""
    kept = {name: sha for name, sha in pinned.items() if not name.endswith(without)}
    return checksums.find_change(kept, hash_backbone(folder, without))
