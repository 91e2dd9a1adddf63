"""Writes NAME.tar.xz, with ONNX exports of the model in worded-2, and their answers.

python tests/formats/write_onnx_archive.py NAME
"""

import json
import tarfile

from writing import HERE, write_archive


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
    write_archive(write, home="{scratch}/home", storage="{scratch}/home")
