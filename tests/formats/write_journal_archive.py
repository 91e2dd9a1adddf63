"""Writes a decision log as killed ingresses leave it: one segment also stored, and one with a torn line.

PYTHONPATH=tests/support python tests/formats/write_journal_archive.py tests/formats/journal-1.tar.xz
"""

import sys
import tarfile
import tempfile

from branchwise.formats.decision_log import DecisionLog, dump_line
from branchwise.formats.journal import JournalWriter
from logged import decision

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        log = DecisionLog.create(folder, {"PII": r"\w+@\w+\.com"})
        log.learn_patterns({"PII": r"555-\d+"})
        writer = JournalWriter(log.journal)
        writer.append(dump_line(decision("stored")))
        log.store_journal()
        writer.append(both := dump_line(decision("both")))
        log.append("decisions", [both], log.segments()[0].stored_name)
        writer.close()
        writer.append(dump_line(decision("journalled")))
        with log.segments()[-1].path.open("ab") as file:
            file.write(dump_line(decision("torn"))[:100])
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            archive.add(folder, "log")
