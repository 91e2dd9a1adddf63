"""What the scripts that write an archive share. They import Branchwise only once its home is set."""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))


def write_archive(write, home="{root}/home", storage="{root}/home", members=(".",)):
    """Calls `write(root, scratch)`, and stores the root under the new name on the command line."""
    with tempfile.TemporaryDirectory(prefix="formats-") as root, tempfile.TemporaryDirectory() as scratch:
        for name, place in {"BRANCHWISE_HOME": home, "BRANCHWISE_STORAGE": storage}.items():
            os.environ[name] = place.format(root=root, scratch=scratch)
        os.environ["HF_HUB_OFFLINE"] = "1"
        write(Path(root), Path(scratch))
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as file:
            for name in members:
                file.add(Path(root, name), name)
