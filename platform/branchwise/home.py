"""Where Branchwise keeps data sets, checkpoints and the embedded registry."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def home() -> Path:
    folder = Path(os.environ.get("BRANCHWISE_HOME") or "~/.branchwise").expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def staged(folder: Path, replace: bool = False) -> Iterator[Path]:
    """Yields a scratch folder that becomes `folder` on success, so a reader never finds half of one."""
    scratch = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}")
    replaced = scratch.with_name(f"{scratch.name}.old")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if replace and folder.exists():
            folder.rename(replaced)
        scratch.replace(folder)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
