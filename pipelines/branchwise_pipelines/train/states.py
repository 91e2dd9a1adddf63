"""DeepSpeed's training state in the storage. Each worker sends and fetches its own share."""

import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist

from branchwise.errors import BranchwiseError
from branchwise.home import home
from branchwise.storage import Place

# Unless the weights are split, only the first worker writes them, and all read them.
_COMMON = "mp_rank_00_model_states.pt"


def save(engine: Any, place: Place) -> None:
    with (place / str(dist.get_rank())).written() as folder:
        engine.save_checkpoint(folder, tag=".", save_latest=False, exclude_frozen_parameters=True)


def restore(engine: Any, place: Place) -> None:
    names = [(place / str(rank)).names() for rank in range(dist.get_world_size())]
    with tempfile.TemporaryDirectory(dir=home(), prefix=".state-") as scratch:
        own, first = Path(scratch, "own"), Path(scratch, "first")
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
