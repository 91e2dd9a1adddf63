"""Writes the marks and a lease that a tracking server's runs leave in the storage of version-1.tar.xz.

PYTHONPATH=tests/support python tests/formats/write_marks_archive.py tests/formats/marks-1.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

from archives import ARCHIVES, unpacked
from branchwise.storage import marks

if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, unpacked(ARCHIVES / "version-1.tar.xz", Path(scratch)):
        marks.add("boxes-0000000000000001", marks.registry_mark(), marks.INGESTED)
        os.environ["MLFLOW_TRACKING_URI"] = "http://127.0.0.1:5000"
        marks.add("boxes-0000000000000002", marks.registry_mark(), marks.INGESTED, "f" * 32)
        with marks.leased("other"), tarfile.open(out, "w:xz") as archive:
            archive.add("home/marks")
            archive.add("home/leases")
