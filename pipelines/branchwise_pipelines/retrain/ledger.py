"""A student's running counts, from its decision log: what recurs, who answers it, and what the audit finds.

It reads each of the log's files once, and is stored with its position in the log, so a restart loses nothing.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Self

from pydantic import BaseModel

from branchwise.formats.decision_log import DecisionLog, Teaching
from branchwise.formats.lines import read_gzipped
from branchwise.formats.takeover import Takeover
from branchwise.formats.versioned import StoredFormat
from branchwise.quality.martingale import Audit
from branchwise.storage.location import Location
from branchwise_pipelines.decision_log.join import is_version_of
from branchwise_pipelines.retrain.folder import Memory, RetrainingFolder

LEDGER_FORMAT = StoredFormat("the student's ledger")
MAX_COUNTED = 1000
MAX_LEARNED = 32
MAX_ID_LENGTH = 100
RECENT_ANSWERS = 500
# Every count is halved after so many requests, so a question that is no longer asked is dropped in time.
HALF_LIFE = 10_000
# A first student is tried once the random answers would hold so many differences at the allowed rate.
DIFFERENCES_TO_START = 20
MIN_ANSWERS = 200
# The next is tried once the teacher's answers have grown by this much, so passes become ever rarer.
GROWTH = 1.3
MIN_NEW_OUTCOMES = 100
# A file is named for when it was begun, and may be stored so much later.
MAX_DELAY = timedelta(minutes=10)
# A journal of this size is stored at once, so that its decisions are counted without delay.
JOURNAL_BYTES = 64 * 2**10


class _Answer(BaseModel):
    """Only what is counted, which is far quicker to read than a whole entry."""

    content_hash: str
    answered_by: str | None = None
    teaching: Teaching | None = None


class _Decision(BaseModel):
    time: datetime
    model: str
    answers: dict[str, _Answer]


class Tally(BaseModel):
    """One question's counts."""

    id: str
    answers: int = 0
    recent: float = 0
    """Its answers, of which older ones count for less and less."""
    by_student: int = 0
    share: float = 0
    """The student's share of the recent answers."""
    has_actions: bool = False
    breaches: int = 0
    since: datetime | None = None
    """The time of the last breach. The teacher's earlier answers no longer count, here or in training."""
    taught: int = 0
    random: int = 0
    audit: Audit = Audit()
    may_differ: float | None = None
    """The audited student's `LearnedQuestion.may_differ`. When that changes, the audit starts again."""

    def start_again(self, breaches: int, time: datetime | None) -> None:
        self.breaches, self.since = breaches, time
        self.taught, self.random, self.audit = 0, 0, Audit()

    def add(self, teaching: Teaching | None, time: datetime, takeover: Takeover) -> None:
        self.answers += 1
        self.recent += 1
        self.by_student += teaching is None
        self.share += ((teaching is None) - self.share) / min(self.answers, RECENT_ANSWERS)
        if teaching is None:
            return
        self.has_actions = teaching.has_action
        self.taught += 1
        self.random += teaching.is_random
        if teaching.breaches < self.breaches or teaching.reason not in ("audit", "withdrawn"):
            return
        if teaching.reason == "audit":
            if teaching.may_differ != self.may_differ:
                self.audit, self.may_differ = Audit(), teaching.may_differ
            self.audit.add(teaching.differs)
        allowed = takeover.get_audit_limit(self.may_differ)
        is_broken = teaching.differs and self.audit.is_broken(allowed, takeover.confidence)
        if is_broken or teaching.reason == "withdrawn":  # an ingress has seen it first
            self.start_again(teaching.breaches + 1, time)


class Ledger(BaseModel):
    format_version: int = LEDGER_FORMAT.version
    teacher: str = ""
    requests: int = 0
    calls_saved: int = 0
    """The requests that never reached the teacher."""
    outcomes: int = 0
    size: int = 0
    """The bytes of the decisions that it has read."""
    questions: dict[str, Tally] = {}
    """By key. Only the commonest are kept."""
    horizon: dict[str, str] = {}
    seen: dict[str, list[str]] = {}
    """By kind of entry: the name before which all files are read, and those that are read after it."""

    @classmethod
    def load(cls, folder: RetrainingFolder, teacher: str) -> Self:
        file = folder.root / "ledger.json"
        ledger = LEDGER_FORMAT.read(cls, file) if file.is_file() else cls()
        if ledger.teacher != teacher:
            ledger.change_teacher(teacher)
        return ledger

    def change_teacher(self, teacher: str) -> None:
        self.teacher = teacher
        for tally in self.questions.values():
            tally.start_again(tally.breaches + 1, None)

    def save(self, folder: RetrainingFolder) -> None:
        (folder.root / "ledger.json").write_bytes(self.model_dump_json().encode())

    def catch_up(self, log: DecisionLog, name: str, takeover: Takeover) -> bool:
        """Counts the files that are new, and returns whether there were any."""
        if sum(segment.size() for segment in log.segments()) >= JOURNAL_BYTES:
            log.store_journal()
        before = self.requests, self.outcomes
        for line in self._read_new(log.list_stored("decisions", self._first_day("decisions")), "decisions"):
            self.size += len(line)
            decision = _Decision.model_validate_json(line)
            if is_version_of(decision.model, name):
                self._count(decision, takeover)
        outcomes = log.list_stored("outcomes", self._first_day("outcomes"))
        self.outcomes += sum(1 for _ in self._read_new(outcomes, "outcomes"))
        return before != (self.requests, self.outcomes)

    def _first_day(self, kind: str) -> str:
        return self.horizon.get(kind, "")[:10]

    def _read_new(self, files: Iterable[Location], kind: str) -> Iterable[bytes]:
        seen = self.seen.setdefault(kind, [])
        known = set(seen)
        for file in files:
            name = f"{file.parent.name}/{file.name}"
            if name > self.horizon.get(kind, "") and name not in known:
                seen.append(name)  # first, so that a damaged file holds up no other
                yield from read_gzipped(file, "Move it out of the log.")
        # From the latest file and not the clock, so that a journal which a crash left behind is still read.
        self.horizon[kind] = _find_horizon(max(seen)) if seen else ""
        self.seen[kind] = [name for name in seen if name > self.horizon[kind]]

    def _count(self, decision: _Decision, takeover: Takeover) -> None:
        self.requests += 1
        if self.requests % HALF_LIFE == 0:
            for tally in self.questions.values():
                tally.recent /= 2
        self.calls_saved += not any(answer.teaching for answer in decision.answers.values())
        for name, answer in decision.answers.items():
            if answer.teaching and answer.answered_by != self.teacher:
                continue
            if answer.content_hash not in self.questions:
                self._evict_rarest(takeover)
                self.questions[answer.content_hash] = Tally(id=name[:MAX_ID_LENGTH])
            self.questions[answer.content_hash].add(answer.teaching, decision.time, takeover)

    def _evict_rarest(self, takeover: Takeover) -> None:
        if len(self.questions) >= MAX_COUNTED:
            # Whether a student's question is withdrawn must never be forgotten.
            kept = [*self.list_commonest(MAX_COUNTED // 2), *self.questions.keys() & takeover.taken.keys()]
            self.questions = {key: self.questions[key] for key in kept}

    def list_commonest(self, count: int = MAX_LEARNED) -> list[str]:
        """Returns the keys of the questions that have lately been asked most."""
        return sorted(self.questions, key=lambda key: self.questions[key].recent, reverse=True)[:count]

    def list_ready(self, takeover: Takeover) -> list[str]:
        """Returns the keys of the questions that have enough answers to learn from."""
        tallies = ((key, self.questions[key]) for key in self.list_commonest())
        return [
            key for key, tally in tallies if tally.random >= count_needed(takeover) and not tally.has_actions
        ]

    def count_new(self, takeover: Takeover, memory: Memory) -> int:
        """Returns how much there is to learn from since the last pass, or 0 if that is too little for one."""
        ready = self.list_ready(takeover)
        new = self.outcomes - memory.outcomes
        is_due = bool(ready) and new >= max(MIN_NEW_OUTCOMES, (GROWTH - 1) * memory.outcomes)
        for key in ready:
            tally = self.questions[key]
            breaches, taught = memory.taught.get(key, (0, 0))
            earlier = taught if breaches == tally.breaches else 0
            new += tally.taught - earlier
            is_due |= tally.taught >= GROWTH * earlier
        return new * is_due


def count_needed(takeover: Takeover) -> int:
    """Returns how many random answers a question needs before a student is tried."""
    return max(MIN_ANSWERS, round(DIFFERENCES_TO_START / (1 - takeover.agreement)))


def _find_horizon(name: str) -> str:
    time = datetime.strptime(name[:17], "%Y-%m-%d/%H%M%S").replace(tzinfo=UTC)
    return f"{time - MAX_DELAY:%Y-%m-%d/%H%M%S}"
