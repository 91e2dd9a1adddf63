"""`serve --learn`: following the decision log, and starting a pass of `retrain` whenever one is due."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from branchwise.artifacts.ref import CHAMPION, AliasRef, VersionRef, parse_ref
from branchwise.errors import first_line
from branchwise.formats.decision_log import DecisionLog
from branchwise.formats.manifest import Manifest
from branchwise.formats.takeover import Takeover
from branchwise.loading.resolve import ResolvedModel
from branchwise.storage.location import Location
from branchwise_pipelines.retrain import Retraining
from branchwise_pipelines.retrain.folder import RetrainingFolder
from branchwise_pipelines.retrain.ledger import Ledger, Tally, count_needed
from branchwise_serve.control.routes import Route, approved_version, first_routes
from branchwise_serve.observability.learning import Learning, QuestionStatus
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import DecisionSettings, ServeSettings

TURN_SECONDS = 0.5
# The loop sleeps this many times as long as its last turn took, up to the time between two saves.
REST_RATIO = 4
SAVE_SECONDS = 10
MAX_PASSES_A_DAY = 48
FIRST_WAIT_SECONDS = 30
MAX_WAIT_SECONDS = 3600
MAX_LOG_BYTES = 2 * 2**30

RunPass = Callable[[bool], Awaitable[Retraining | None]]
"""Runs a pass elsewhere or, given True, starts again with the version that the teacher's alias now names."""


def route_student(teacher: str, settings: ServeSettings) -> tuple[Route, ServeSettings]:
    """Returns the route of the teacher's student, and the settings with all that it needs."""
    from branchwise_pipelines.retrain.start import start_learning

    learn, precision = settings.learn, settings.engine.precision
    assert learn
    started = start_learning(teacher, learn.agreement, learn.student, precision)
    (route,) = first_routes([str(AliasRef(started.name, CHAMPION))])
    if started.questions:
        spec = route.model.manifest.spec.model_copy(update={"questions": started.questions})
        route = replace(route, listed=route.model.with_manifest(spec=spec, takeover=None))
    decisions = settings.decisions or DecisionSettings(location="")
    location = decisions.location or str(RetrainingFolder(started.name).root / "log")
    found = {
        "teacher": teacher,
        "precision": precision,
        "takes_any_name": not started.teachers_names,
        "owns_log": not decisions.location,
    }
    changes = {
        "learn": learn.model_copy(update=found),
        "decisions": decisions.model_copy(update={"location": location}),
        "aliases": dict.fromkeys((*started.teachers_names, *settings.aliases), started.name),
        # The precision was the teacher's. The student runs as it was judged.
        "engine": settings.engine.model_copy(update={"precision": "auto"}),
    }
    return route, settings.model_copy(update=changes)


def note_log(route: Route, location: str) -> None:
    """Tells `retrain` where a registered model's decisions go."""
    if isinstance(route.model.ref, VersionRef):
        RetrainingFolder(route.model.ref.name).note_log(location)


def _trim(log: DecisionLog) -> None:
    size = 0
    for file in reversed(log.list_stored("decisions")):
        size += file.size()
        if size > MAX_LOG_BYTES:
            file.remove()


def _describe_question(key: str, tally: Tally, takeover: Takeover) -> QuestionStatus:
    learned = next((question for question in takeover.questions if question.key == key), None)
    stage = "collecting"
    detail = f"It has {tally.random:,} answers, and a student needs {count_needed(takeover):,}."
    if tally.has_actions:
        stage, detail = "teacher", "The teacher's answers carry actions, which a student cannot promise."
    elif learned and learned.breaches >= tally.breaches:
        stage, detail = "student" if key in takeover.taken else stage, takeover.describe(learned)
    elif key in takeover.taken:
        stage = "withdrawn"
    return QuestionStatus(
        **tally.model_dump(include={"id", "answers", "by_student", "share", "breaches"}),
        key=key,
        stage=stage,
        detail=detail,
        judged_by=learned.judged_by if learned else "teacher",
        audited=tally.audit.checked,
        differed=tally.audit.differed,
    )


class LearningLoop:
    """Runs in the controller. It keeps its state in the storage, so a new controller can carry on."""

    def __init__(self, route: Route, settings: ServeSettings, monitor: Monitor, run_pass: RunPass) -> None:
        assert settings.learn and settings.decisions and route.model.manifest.escalation
        self._settings = settings.learn
        self._log = DecisionLog(Location(settings.decisions.location))
        self._monitor = monitor
        self._run_pass = run_pass
        self._teacher = route.model.manifest.escalation.to
        self._folder = RetrainingFolder(route.model.manifest.name)
        self._ledger = Ledger.load(self._folder, self._teacher)
        self._pass: asyncio.Task[Retraining | None] | None = None
        self._is_paused = self._is_switching = False
        self._saved_at = 0.0
        self._trimmed_size = 0
        self._wait = self._waits_until = 0.0
        self._registry: Any = None
        self.status = self._describe(route.model.manifest)

    def _catch_up(self, model: ResolvedModel) -> tuple[bool, bool]:
        """Reads the log and the registry. Returns whether a pass is due, and whether the teacher is new."""
        from branchwise.registry.aliases import Aliases
        from branchwise.registry.versions import Registry

        manifest = model.manifest
        assert manifest.takeover and manifest.escalation
        ledger = self._ledger
        if ledger.teacher != manifest.escalation.to:
            ledger.change_teacher(manifest.escalation.to)
        has_news = ledger.catch_up(self._log, manifest.name, manifest.takeover)
        if self._settings.owns_log and ledger.size - self._trimmed_size > MAX_LOG_BYTES / 10:
            _trim(self._log)
            self._trimmed_size = ledger.size
        memory = self._folder.recall()
        recent = [time for time in memory.times if datetime.now(UTC) - time < timedelta(days=1)]
        is_worth_it = len(recent) < MAX_PASSES_A_DAY and ledger.count_new(manifest.takeover, memory)
        is_due = not self._pass and bool(is_worth_it or self._folder.current_pass.is_whole())
        if has_news and (is_due or time.monotonic() - self._saved_at > SAVE_SECONDS):
            ledger.save(self._folder)
            self._saved_at = time.monotonic()

        self._registry = self._registry or Registry()
        aliases = Aliases(self._registry, manifest.name)
        self._is_paused = aliases.is_rolled_back(CHAMPION)
        self._is_switching = model.ref != VersionRef(manifest.name, aliases.holders.get(CHAMPION, 0))
        teacher, ref = self._teacher, parse_ref(self._settings.teacher)
        if isinstance(ref, AliasRef) and (
            number := approved_version(Aliases(self._registry, ref.name), ref.alias)
        ):
            teacher = str(VersionRef(ref.name, number))
        if manifest.escalation.to == teacher:
            self._teacher = teacher
        return is_due and not self._is_paused, teacher != self._teacher

    async def turn(self, route: Route) -> None:
        """Updates the counts, reports a pass that has ended, and starts the next if one is due."""
        manifest = route.model.manifest
        if self._pass and self._pass.done():
            self._end_pass(route.label, self._pass)
        is_due = has_new_teacher = False
        try:
            is_due, has_new_teacher = await asyncio.to_thread(self._catch_up, route.model)
        except Exception as error:  # answers and audits go on
            self._monitor.alert(
                route.label, "learning_stalled", f"It cannot follow the log. {str(error)[:500]}"
            )
        else:
            self._monitor.alert(route.label, "learning_stalled", None)
        if (is_due or has_new_teacher) and not self._pass and time.monotonic() >= self._waits_until:
            self._pass = asyncio.ensure_future(self._run_pass(has_new_teacher))
        self.status = self._describe(manifest, is_due)
        withdrawn = ", ".join(
            repr(question.id) for question in self.status.questions if question.stage == "withdrawn"
        )
        message = f"The promise broke for {withdrawn}. The teacher answers until it is learned again."
        self._monitor.alert(route.label, "takeover_withdrawn", message if withdrawn else None)

    def _end_pass(self, label: str, ended: asyncio.Task[Retraining | None]) -> None:
        self._pass = None
        error = ended.exception()
        result = None if error else ended.result()
        self._monitor.alert(
            label, "learning_failed", f"A pass failed. {first_line(error)[:500]}" if error else None
        )
        if result:
            self._monitor.log("retrained", route=label, **result.dump())
        is_idle = bool(error) or not result or result.outcome in ("too little", "busy")
        self._wait = min(MAX_WAIT_SECONDS, max(FIRST_WAIT_SECONDS, 2 * self._wait)) if is_idle else 0
        self._waits_until = time.monotonic() + self._wait

    async def keep_turning(self, get_route: Callable[[], Route]) -> None:
        try:
            while True:
                started = time.monotonic()
                await self.turn(get_route())
                rest = REST_RATIO * (time.monotonic() - started)
                await asyncio.sleep(min(SAVE_SECONDS, max(TURN_SECONDS, rest)))
        finally:
            if self._pass:
                self._pass.cancel()

    def _describe(self, manifest: Manifest, is_due: bool = False) -> Learning:
        ledger, takeover = self._ledger, manifest.takeover or Takeover()
        keys = dict.fromkeys(
            [*ledger.list_commonest(), *filter(ledger.questions.__contains__, takeover.taken)]
        )
        questions = [_describe_question(key, ledger.questions[key], takeover) for key in keys]
        states = {
            "training": self._pass,
            "switching": self._is_switching,
            "paused": self._is_paused,
            "waiting": is_due,
            "watching": True,
        }
        return Learning(
            teacher=ledger.teacher,
            agreement=takeover.agreement,
            state=next(state for state, holds in states.items() if holds),
            requests=ledger.requests,
            calls_saved=ledger.calls_saved,
            questions=questions,
        )
