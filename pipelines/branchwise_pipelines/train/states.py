"""DeepSpeed's training state in the storage. Each worker sends and fetches its own share."""

import zipfile
from pathlib import Path
from typing import Any

import torch.distributed as dist

from branchwise.errors import BranchwiseError
from branchwise.home import home
from branchwise.scratch import scratch_folder
from branchwise.storage import Place

# Unless the weights are split, only the first worker writes them, and all read them.
_COMMON = "mp_rank_00_model_states.pt"


def save(engine: Any, place: Place) -> None:
    with (place / str(dist.get_rank())).written() as folder:
        engine.save_checkpoint(folder, tag=".", save_latest=False, exclude_frozen_parameters=True)


def check(place: Place) -> None:
    """On the driver, where a damaged file cannot pass for a lost worker. A store has checksums instead."""
    for file in sorted(Path(str(place)).glob("*/*.pt")) if place.is_path else ():
        try:
            with zipfile.ZipFile(file) as archive:
                is_whole = archive.testzip() is None
        except (zipfile.BadZipFile, EOFError):
            is_whole = False
        if not is_whole:
            raise BranchwiseError(
                f"The training state {file} is damaged. Restore it from a copy, or start a new run."
            )


def restore(engine: Any, place: Place) -> None:
    names = [(place / str(rank)).names() for rank in range(dist.get_world_size())]
    with scratch_folder(home()) as scratch:
        own, first = scratch / "own", scratch / "first"
        own.mkdir()
        (place / str(dist.get_rank())).download(names[dist.get_rank()], own)
        if dist.get_rank() and _COMMON in names[0]:
            (place / "0").download([_COMMON], first)
            (first / _COMMON).rename(own / _COMMON)
        for name in set().union(*names):  # DeepSpeed looks for the other workers' files, but reads none
            (own / name).touch()
        # It only warns about a missing state, and training would go on from the wrong weights.
        if not engine.load_checkpoint(scratch, tag=own.name, load_module_strict=False)[0]:
            raise BranchwiseError(f"The training state is missing from {place}. Start a new run.")
    # ZeRO-3 learns which weights a module reads from its first pass, but only if none is gathered yet.
    engine.empty_partition_cache()
