"""The guard's arrays, as files in a checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from branchwise.artifacts.checkpoint import NGRAMS, TOPICS, Checkpoint
from branchwise.decision.guard import NUM_HASHES, Guard
from branchwise.formats.manifest import StateProfile


def load_guard(profile: StateProfile, checkpoint: Checkpoint) -> Guard:
    def read(name: str, key: str, *optional: str) -> list[Any]:
        try:
            arrays = load_file(checkpoint.folder / name)
            return [arrays[key], *map(arrays.get, optional)]
        except (SafetensorError, OSError, KeyError) as error:
            raise checkpoint.damaged(f"{name}: {error}") from None

    seen = np.unpackbits(read(NGRAMS, "seen")[0], count=NUM_HASHES).view(bool)
    topics = profile.topics
    has_prototypes = topics and (topics.limit is not None or (checkpoint.folder / TOPICS).is_file())
    return Guard(
        profile, seen, *(read(TOPICS, "prototypes", "labels", "projection") if has_prototypes else ())
    )


def save_guard(guard: Guard, folder: Path) -> None:
    """Writes the n-grams and prototypes. The profile goes in the manifest, which is written next."""
    files = {NGRAMS: {"seen": np.packbits(guard.seen)}}
    if guard.prototypes is not None:
        files[TOPICS] = {"prototypes": guard.prototypes}
        if guard.labels is not None and guard.projection is not None:
            files[TOPICS] |= {"labels": guard.labels, "projection": guard.projection}
    for name, arrays in files.items():
        scratch = folder / f".{name}"
        scratch.write_bytes(save(arrays))
        scratch.replace(folder / name)
