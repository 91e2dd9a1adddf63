"""Writes NAME.tar.xz: a storage's copy of a log's erasures, and records of an erased and a kept request.

python tests/formats/write_erasures_archive.py NAME
"""

from writing import write_archive


def write(root, scratch):
    from branchwise_pipelines.feedback.erasing import erase
    from logged import decision, match, outcome, write_log

    decisions = [decision("erased", seconds=0.5), decision("kept", seconds=1.5)]
    told = [outcome(each, label="red") for each in decisions]
    log = write_log(root / "log", decisions, told)
    cases, _ = match(decisions, told)
    (root / "records.jsonl").write_text("".join(f"{case.record().as_json()}\n" for case in cases))
    erase(log, {decisions[0].request_id})


if __name__ == "__main__":
    write_archive(write, storage="{root}/storage", members=("storage/erasures", "records.jsonl"))
