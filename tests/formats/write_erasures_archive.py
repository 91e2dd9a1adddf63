"""Writes NAME.tar.xz: a storage's copy of a log's erasures, and records of an erased and a kept request.

python tests/formats/write_erasures_archive.py NAME
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))


def write(root):
    from branchwise_pipelines.feedback.erasing import erase
    from logged import decision, match, outcome, write_log

    decisions = [decision("erased", seconds=0.5), decision("kept", seconds=1.5)]
    told = [outcome(each, label="red") for each in decisions]
    log = write_log(root / "log", decisions, told)
    cases, _ = match(decisions, told)
    (root / "records.jsonl").write_text("".join(f"{case.record().as_json()}\n" for case in cases))
    erase(log, {decisions[0].request_id})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="formats-") as folder:
        os.environ.update(BRANCHWISE_HOME=f"{folder}/home", BRANCHWISE_STORAGE=f"{folder}/storage")
        write(Path(folder))
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as file:
            for name in ("storage/erasures", "records.jsonl"):
                file.add(Path(folder, name), name)
