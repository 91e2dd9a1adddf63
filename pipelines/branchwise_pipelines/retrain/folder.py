"""What the passes of one model keep in the storage: how far they have read, and the current pass."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from branchwise.formats.manifest import Escalation, LogPosition
from branchwise.formats.takeover import Takeover
from branchwise.formats.versioned import StoredFormat
from branchwise.storage.location import Location, storage
from branchwise.storage.lock import LockCheck, hold_lock
from branchwise.storage.private import make_private_folder

MEMORY_FORMAT = StoredFormat("the record of retraining")
PLAN_FORMAT = StoredFormat("the retraining pass", is_strict=True)
TRAFFIC = "traffic.jsonl"
PLAN = "plan.json"
BUSY = "Another pass is running."


class Memory(BaseModel):
    """What the last pass was given and had read, whether or not its version was promoted."""

    format_version: int = MEMORY_FORMAT.version
    attempts: int = 0
    until: datetime | None = None
    sheets: list[str] = []
    policy: str | None = None
    reviewed: list[int] | None = None
    """A hash of each answer in those sheets."""
    taught: dict[str, tuple[int, int]] = {}
    """For a student, by question: its breaches, and how many answers the teacher had given since the last."""
    outcomes: int = 0
    """For a student, how many the log had received."""
    times: list[datetime] = []
    """When the latest passes began."""


class Plan(BaseModel):
    """A pass, which is fixed before it trains. Its records are beside it."""

    format_version: int = PLAN_FORMAT.version
    run: str
    """The name under which its run resumes."""
    recipe: dict[str, Any]
    new: int
    read: LogPosition
    then: Memory
    """The memory to store once the pass has ended."""
    takeover: Takeover | None = None
    teacher: Escalation | None = None


@dataclass(frozen=True)
class RetrainingFolder:
    name: str

    @property
    def root(self) -> Location:
        return storage() / "retraining" / self.name

    @property
    def current_pass(self) -> Location:
        return self.root / "pass"

    def create(self) -> None:
        if self.root.is_path:  # it holds callers' states, as the log does
            for folder in (self.root.parent, self.root):
                make_private_folder(Path(str(folder)))

    def locked(self) -> AbstractContextManager[LockCheck]:
        self.create()
        return hold_lock(self.root / "lock", BUSY)

    def note_log(self, location: str) -> None:
        """Notes where the model's decisions go, so that `retrain` need not be told."""
        self.create()
        (self.root / "log.txt").write_bytes(location.encode())

    def find_log(self) -> str | None:
        return ((self.root / "log.txt").read_if_there() or b"").decode() or None

    def recall(self) -> Memory:
        file = self.root / "memory.json"
        return MEMORY_FORMAT.read(Memory, file) if file.is_file() else Memory()

    def remember(self, memory: Memory) -> None:
        (self.root / "memory.json").write_bytes(memory.model_dump_json().encode())

    def find_plan(self) -> Plan | None:
        return PLAN_FORMAT.read(Plan, self.current_pass / PLAN) if self.current_pass.is_whole() else None
