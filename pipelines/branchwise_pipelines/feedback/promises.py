"""Whether each promise holds on live traffic, by a test that stays valid however often it is read.

Shapes: M minutes with decisions, in order.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Literal

import numpy as np

from branchwise.contract.costs import REVIEW
from branchwise.contract.promises import PAIR, Promise, Target
from branchwise.formats.decision_log import LoggedAnswer
from branchwise.loading.resolve import ResolvedModel
from branchwise.quality.martingale import measure_evidence
from branchwise_pipelines.decision_log.outcomes import Case, KnownOutcome
from branchwise_pipelines.feedback import LivePromise

Finding = Literal["passed", "failed", "no case", "wrong with no label"]


class _Tally:
    """One promise's decisions, by minute and by whether the action caught the case or let it through."""

    def __init__(self, promise: Promise) -> None:
        self.promise = promise
        self._known: Counter[tuple[int, bool, Finding]] = Counter()
        self._silent: Counter[tuple[int, bool, Finding | None]] = Counter()
        """Those with no outcome, by what they would be if the action was right."""
        self._has_heard_good_news = False

    def add(self, minute: int, action: str, top: str, truth: str | None, is_wrong: bool) -> None:
        """`truth` is None if no outcome names it, and `is_wrong` is then what one says of the action."""
        promise = self.promise
        is_caught = action == REVIEW or (promise.kind == "min_recall" and action == promise.answer)
        self._has_heard_good_news |= truth == action
        if promise.kind in ("error_rate", "min_precision") and (
            action == REVIEW or promise.answer not in (None, action)
        ):
            return

        def judge(answer: str | None) -> Finding:
            if promise.kind != "min_recall":
                return "passed" if answer == (top if promise.kind == "accuracy" else action) else "failed"
            if answer is None and not is_caught:
                return "wrong with no label"
            if answer == promise.answer:
                return "passed" if is_caught else "failed"
            return "no case"

        if truth is not None or is_wrong:
            self._known[minute, is_caught, judge(truth)] += 1
        else:
            self._silent[minute, is_caught, None if action == REVIEW else judge(action)] += 1

    def report(self, model: str, question: str) -> LivePromise:
        promise = self.promise
        known: Counter[tuple[int, bool, Finding]] = self._known.copy()
        totals: Counter[bool] = Counter()
        # Where only mistakes are ever reported, the rest must be taken for right.
        trusts_silence = not self._has_heard_good_news and any(key[2] == "failed" for key in known)
        for (minute, is_caught, finding), count in self._silent.items():
            if trusts_silence and finding:
                known[minute, is_caught, finding] += count
            else:
                totals[is_caught] += count
        findings: dict[bool, Counter[Finding]] = defaultdict(Counter)
        for (_, is_caught, finding), count in known.items():
            findings[is_caught][finding] += count
            totals[is_caught] += count
        # Flagged cases are checked more often than others, so both kinds are thinned to the lower share.
        shares = {side: counts.total() / totals[side] for side, counts in findings.items()}
        is_one_sided = promise.kind == "min_recall" and shares.keys() != totals.keys()
        by_minute: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for (minute, is_caught, finding), count in known.items():
            if finding in ("passed", "failed"):
                by_minute[minute][finding == "failed"] += count * min(shares.values()) / shares[is_caught]
        result = LivePromise(
            **promise.model_dump(include=set(Target.model_fields)),
            model=model,
            question=question,
            status="unknown",
            cases=sum(counts["passed"] + counts["failed"] for counts in findings.values()),
            measured=None,
            trusts_silence=trusts_silence,
        )
        if by_minute and not is_one_sided:
            minutes_M = np.array(sorted(by_minute))
            passes_M, failures_M = np.array([by_minute[minute] for minute in minutes_M]).T
            failed = failures_M.sum() / (passes_M + failures_M).sum()
            result.measured = float(failed if promise.kind == "error_rate" else 1 - failed)
            evidence = measure_evidence(minutes_M, passes_M, failures_M, promise.allowed)
            if evidence >= -math.log(1 - promise.confidence):
                result.status = "broken"
            elif not findings[False]["wrong with no label"]:  # any of those may be a miss
                result.status = "holds"
        return result


def _read_answer(
    model: ResolvedModel, name: str, answer: LoggedAnswer, known: KnownOutcome | None
) -> tuple[str, str, str | None, bool] | None:
    """Returns the arguments of `_Tally.add`, in the version's own names. None if exploration hid them."""
    action = max(answer.propensities, key=answer.propensities.__getitem__)
    label, was_right = known or KnownOutcome()
    if label is None and action != answer.action:
        return None
    truth = answer.acted_on if label is None and was_right else label
    rename = model.questions.taxonomy.rename
    return rename(name, action), rename(name, answer.top), truth and rename(name, truth), was_right is False


class PromiseMonitor:
    """Counts a log's cases against the promises of the versions that answered them."""

    def __init__(self, fetch: Callable[[str], ResolvedModel | None], since: datetime | None = None) -> None:
        """`fetch` is called for every case. It gives None for a version that is not to be judged."""
        self._fetch = fetch
        self._since = since
        self._tallies: dict[str, dict[str, list[_Tally]]] = {}

    def watch(self, cases: Iterable[Case]) -> Iterator[Case]:
        for case in cases:
            if model := self._fetch(case.decision.model):
                self._add(model, case)
            yield case

    def _add(self, model: ResolvedModel, case: Case) -> None:
        decision = case.decision
        if decision.model not in self._tallies:
            self._tallies[decision.model] = defaultdict(list)
            for name, promise in model.manifest.promises:
                if promise.status != "unmet" and not promise.is_agreement:
                    self._tallies[decision.model][name].append(_Tally(promise))
        tallies = self._tallies[decision.model]
        if not tallies:
            return
        start = max(model.manifest.created, self._since or model.manifest.created)
        minute = max(0, int((decision.time - start).total_seconds() // 60))
        # A request's answers are not independent, so the pair's accuracy takes one of them.
        drawn = int(decision.request_id[-6:], 16) % len(decision.answers)
        for position, (asked, answer) in enumerate(decision.answers.items()):
            policy = model.questions.standing(model.questions.taxonomy.modernise(answer.question)).policy
            name = policy.name if policy else ""
            own = [*tallies.get(name, ()), *(tallies.get(PAIR, ()) if position == drawn else ())]
            if own and (seen := _read_answer(model, name, answer, case.known.get(asked))):
                for tally in own:
                    tally.add(minute, *seen)

    def report(self) -> list[LivePromise]:
        return [
            tally.report(model, name)
            for model, by_name in sorted(self._tallies.items())
            for name, tallies in by_name.items()
            for tally in tallies
        ]
