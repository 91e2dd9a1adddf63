"""Moving an alias, and the history that says who moved it, when and why.

MLflow keeps no history and has no transactions. So a move is first written down as pending, then the alias
is set in one call, and then the record is confirmed. A pending move counts only if the alias shows it.
Processes that share a home take turns, and each refuses a change that was decided on an earlier state.
"""

import logging
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from branchwise.artifacts.ref import VersionRef
from branchwise.errors import BranchwiseError, InputError
from branchwise.formats.versioned import StoredFormat
from branchwise.registry.runs import reported
from branchwise.registry.versions import Registry
from branchwise.storage.home import exclusively, home, who_am_i

MOVE_FORMAT = StoredFormat("The model's history")
CANARY_FORMAT = StoredFormat("The canary")
MOVE_TAG = "branchwise.move."
CANARY_TAG = "branchwise.trial."
MAX_REASON_LENGTH = 1000

logger = logging.getLogger(__name__)


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class Move(BaseModel):
    """One entry in an alias's history: a promotion, a forced one or a rollback."""

    format_version: int = MOVE_FORMAT.version
    action: Literal["promote", "force", "rollback"]
    alias: str
    version: int
    previous: int | None
    reason: str | None = None
    failed_rules: list[str] = []
    who: str = Field(default_factory=who_am_i)
    when: datetime = Field(default_factory=_now)
    is_pending: bool = True


class Canary(BaseModel):
    """A version that endpoints try out beside an alias's holder."""

    format_version: int = CANARY_FORMAT.version
    version: int
    share: float = Field(gt=0, le=1)
    is_shadow: bool
    reason: str | None = None
    failed_rules: list[str] = []
    """The gate's rules that it was forced past."""
    who: str = Field(default_factory=who_am_i)
    when: datetime = Field(default_factory=_now)


def check_names(alias: str, reason: str | None) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", alias) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
        raise InputError(
            f"{alias!r} cannot be an alias. Use letters, digits, - and _, but not latest or v1, v2..."
        )
    if len(reason or "") > MAX_REASON_LENGTH:
        raise InputError(f"A reason is at most {MAX_REASON_LENGTH:,} characters. Shorten it.")


def abridged(failed_rules: Sequence[str]) -> list[str]:
    """Returns as much of them as fits in a tag."""
    return [rule[:300] for rule in failed_rules[:10]]


class Aliases:
    """One model's aliases and their history, as they were when this was made."""

    def __init__(self, registry: Registry, name: str) -> None:
        self._registry = registry
        self._name = name
        entry = registry.model(name)
        self.holders = {alias: int(number) for alias, number in entry.aliases.items()}
        self._tags = dict(entry.tags)
        self._moves = {
            key: MOVE_FORMAT.loads(Move, text)
            for key, text in sorted(entry.tags.items())
            if key.startswith(MOVE_TAG)
        }

    def _happened(self, move: Move) -> bool:
        return not move.is_pending or self.holders.get(move.alias) == move.version

    def history(self, alias: str | None = None) -> list[Move]:
        """Returns the moves that happened, of one alias or of all, oldest first."""
        return [move for move in self._moves.values() if self._happened(move) and alias in (None, move.alias)]

    def is_on_record(self, alias: str) -> bool:
        """Whether the gate, or someone who gave a reason, put the present holder there."""
        history = self.history(alias)
        return bool(history) and history[-1].version == self.holders.get(alias)

    def is_rolled_back(self, alias: str) -> bool:
        """Whether a person has undone a promotion, and nobody has made one since."""
        return [move.action for move in self.history(alias)[-1:]] == ["rollback"]

    def canary(self, alias: str) -> Canary | None:
        """Returns the alias's canary, if it has one. A canary ends when the alias next moves."""
        text = self._tags.get(CANARY_TAG + alias)
        if text is None:
            return None
        canary = CANARY_FORMAT.loads(Canary, text)
        return canary if canary.version != self.holders.get(alias) else None

    @contextmanager
    def locked(self, alias: str, holder: int | None) -> Iterator["Aliases"]:
        """Yields the aliases as they are now, which no other process of this home changes during the block.

        `holder` is the version that the caller took to hold the alias. If another does, that is refused.
        """
        with exclusively(home() / "aliases.lock"):
            now = Aliases(self._registry, self._name)
            if (number := now.holders.get(alias)) != holder:
                change = f"moved to version {number}" if number else "was removed"
                raise BranchwiseError(
                    f"{self._name}@{alias} {change} meanwhile, so this change is refused. See "
                    f"`branchwise models history {self._name}`, and try again if you still want it."
                )
            yield now

    def set_canary(self, alias: str, canary: Canary | None) -> None:
        """Starts or ends a trial, unless the alias's holder or its canary has changed since this was made."""
        with self.locked(alias, self.holders.get(alias)) as now:
            if now.canary(alias) != self.canary(alias):
                raise BranchwiseError(
                    f"The canary of {self._name}@{alias} was changed meanwhile, so this change is refused. "
                    "Try again if you still want it."
                )
            now._store_canary(alias, canary)
            self._tags = now._tags

    def _store_canary(self, alias: str, canary: Canary | None) -> None:
        key = CANARY_TAG + alias
        with reported():
            if canary:
                self._tags[key] = canary.model_dump_json()
                self._registry.client.set_registered_model_tag(self._name, key, self._tags[key])
            elif self._tags.pop(key, None):
                self._registry.client.delete_registered_model_tag(self._name, key)

    def move(self, move: Move) -> None:
        client = self._registry.client
        name = self._name

        def confirm(key: str, move: Move) -> None:
            confirmed = move.model_copy(update={"is_pending": False})
            client.set_registered_model_tag(name, key, confirmed.model_dump_json())

        with self.locked(move.alias, move.previous) as now, reported():
            for key, earlier in now._moves.items():
                if earlier.is_pending and earlier.alias == move.alias:
                    if now._happened(earlier):
                        confirm(key, earlier)
                    else:
                        client.delete_registered_model_tag(name, key)
            last = max((int(key.split(".")[-2]) for key in now._moves), default=0)
            key = f"{MOVE_TAG}{last + 1:08}.{uuid.uuid4().hex[:8]}"
            client.set_registered_model_tag(name, key, move.model_dump_json())
            client.set_registered_model_alias(name, move.alias, str(move.version))
            confirm(key, move)
            now._store_canary(move.alias, None)

    def promote(
        self, alias: str, version: int, previous: int | None, reason: str | None, failed: Sequence[str] = ()
    ) -> None:
        """Moves the alias from `previous`, the holder judged against. With failed rules, it is forced."""
        self.move(
            Move(
                action="force" if failed else "promote",
                alias=alias,
                version=version,
                previous=previous,
                reason=reason,
                failed_rules=abridged(failed),
            )
        )

    def _is_whole(self, number: int) -> bool:
        try:
            self._registry.verify(self._registry.resolve(VersionRef(self._name, number)))
        except InputError:
            logger.warning("Warning: version %d is deleted or damaged, and is passed over.", number)
            return False
        return True

    def roll_back(self, alias: str, reason: str | None) -> Move:
        """Undoes the latest move that is still in force, one made outside Branchwise too."""
        held: list[int] = []
        for move in self.history(alias):
            if move.action == "rollback":
                while held and held[-1] != move.version:
                    held.pop()
            else:
                if move.previous and held[-1:] != [move.previous]:
                    held.append(move.previous)
                if move.version != move.previous:
                    held.append(move.version)
        if held[-1:] == [self.holders.get(alias)]:
            held.pop()
        while held and not self._is_whole(held[-1]):
            held.pop()
        if not held:
            raise InputError(f"{self._name}@{alias} has no earlier version to go back to.")
        move = Move(
            action="rollback", alias=alias, version=held[-1], previous=self.holders.get(alias), reason=reason
        )
        self.move(move)
        return move
