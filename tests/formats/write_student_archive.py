"""Writes NAME.tar.xz, with a student that has taken questions over, its log, its ledger and a pass in hand.

python tests/formats/write_student_archive.py NAME
"""

import json
from datetime import UTC, datetime

from writing import write_archive

ENCODER = "branchwise-tests/student"


def write(root, scratch):
    from answers import save_encoder_checkpoint
    from branchwise import Decider
    from branchwise.artifacts import snapshots
    from branchwise.contract.hashing import content_hash
    from branchwise.contract.requests import Request
    from branchwise.formats.manifest import LogPosition, Manifest
    from branchwise.formats.takeover import LearnedQuestion, Takeover
    from branchwise.lifecycle.revisions import write_revision
    from branchwise.loading.endpoints import allow_endpoint
    from branchwise.loading.pinning import pin_target
    from branchwise.model.spec import Backbone
    from branchwise_pipelines.retrain.folder import PLAN, Memory, Plan, RetrainingFolder
    from branchwise_pipelines.retrain.ledger import Ledger
    from branchwise_pipelines.retrain.student import write_records
    from logged import answered, decision, write_log
    from tiny import save_encoder, sentence_files
    from toy_task import QUESTIONS, boxes

    save_encoder(scratch, "bert", sentence_files(16), hidden_size=16)
    snapshots.save(Backbone(name=ENCODER, revision="0" * 40), None, scratch)
    requests = [{"state": state, "questions": QUESTIONS} for state in boxes(12)]
    folder = save_encoder_checkpoint(root / "student", ENCODER, "apart", "student")
    gaps = sorted(
        abs(2 * each["answers"]["round"]["noul"] - 1) for each in Decider.load(folder).decide_many(requests)
    )
    asked = Request.model_validate(requests[0]).questions
    leads = {"colour": 1e-6, "size": None, "round": (gaps[5] + gaps[6]) / 2}
    learned = [
        LearnedQuestion(id=name, key=content_hash(asked[name]), min_lead=leads[name]) for name in asked
    ]
    manifest, teacher = Manifest.read(folder), pin_target(f"base:{ENCODER}")
    manifest.takeover, manifest.escalation = Takeover(agreement=0.9, attempt=1, questions=learned), teacher
    manifest.lineage.read = read = LogPosition(log="log", until=datetime.now(UTC))
    write_revision(folder, manifest)
    expected = {"requests": requests, "student": Decider.load(folder).decide_many(requests)}
    (root / "expected.json").write_text(json.dumps(expected))

    def taught(number):
        teaching = {"reason": "audit" if number >= 200 else "untrained", "differs": number == 205}
        answer = answered(QUESTIONS["round"], [0.1, 0.9], "true", answered_by=teacher.to, teaching=teaching)
        return decision(f"box {number}", model="models:/student/2", round=answer)

    log, kept = write_log(root / "log", list(map(taught, range(210)))), RetrainingFolder("student")
    kept.note_log("log")
    ledger = Ledger(teacher=teacher.to)
    ledger.catch_up(log, "student", manifest.takeover)
    ledger.save(kept)
    memory = Memory(attempts=2, until=read.until, taught={learned[-1].key: (0, 100)}, times=[read.until])
    kept.remember(memory)
    with kept.current_pass.written() as scratch:
        recipe, takeover = write_records(manifest, ledger, log, 2, scratch)
        plan = Plan(
            run="a-pass", recipe=recipe, new=110, read=read, then=memory, takeover=takeover, teacher=teacher
        )
        (scratch / PLAN).write_text(plan.model_dump_json())
    allow_endpoint("http://127.0.0.1:9")


if __name__ == "__main__":
    write_archive(write)
