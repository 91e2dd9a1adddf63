"""Writes NAME.tar.xz, with ONNX exports of the model in worded-2, and their answers.

python tests/formats/write_onnx_archive.py NAME
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def write(root, scratch):
    from branchwise import Decider
    from branchwise.formats.manifest import Manifest
    from branchwise.lifecycle.onnx import export_onnx

    with tarfile.open(HERE / "worded-2.tar.xz") as file:
        file.extractall(scratch, filter="data")
    model = scratch / "worded"
    Manifest.read(model).model_copy(update={"precision": "int8"}).write(model)
    export_onnx(str(model), root / "onnx")
    requests = json.loads((scratch / "expected.json").read_text())["requests"]
    expected = {"requests": requests}
    for key, precision in (("onnx", "fp32"), ("int8", "auto")):
        expected[key] = Decider.load(root / "onnx", precision=precision).decide_many(requests)
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="formats-") as folder, tempfile.TemporaryDirectory() as work:
        os.environ.update(
            BRANCHWISE_HOME=f"{work}/home", BRANCHWISE_STORAGE=f"{work}/home", HF_HUB_OFFLINE="1"
        )
        write(Path(folder), Path(work))
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as file:
            file.add(folder, ".")
