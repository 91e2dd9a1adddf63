"""Writes scores that have the text and the top probability, by the model in version-1.tar.xz.

PYTHONPATH=tests/support python tests/formats/write_scores_archive.py tests/formats/scores-1.tar.xz
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from archives import ARCHIVES, unpacked
from commands import branchwise

if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, unpacked(ARCHIVES / "version-1.tar.xz", Path(scratch)):
        branchwise("score", "models:/boxes/1", "boxes.csv", "--out", "with-text", "--keep-text")
        with tarfile.open(out, "w:xz") as archive:
            archive.add("with-text")
