"""Writes NAME.tar.xz, with what an endpoint's answer, guess and refusal store.

python tests/formats/write_teacher_archive.py NAME
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))


def write(root):
    from mock_teacher import answering, mock_teacher

    def reply(body):
        if body["state"] == "row 2":
            return 400, {}, {}
        return answering(body, on_state=["length"] if body["state"] == "row 1" else [])

    with mock_teacher() as server:
        server.reply = reply
        server.ask(3)
    (root / "url").write_text(server.url)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="formats-") as folder:
        os.environ.update(BRANCHWISE_HOME=folder, BRANCHWISE_STORAGE=folder)
        write(Path(folder))
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as file:
            file.add(folder, ".")
