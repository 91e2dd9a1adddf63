"""Many replays of a takeover in one process, to count how often the promise breaks.

The product's own code counts, divides the rows, audits, sets each threshold and judges each student. Only
the student is cheaper: a ridge regression on the encoder's vectors. Requests are drawn with replacement from
the stored states, so each student's true share of differences is known.
"""

from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
from scipy.special import softmax

from baselines import embed
from branchwise.decision.layout import measure_leads
from branchwise.formats.decision_log import Teaching
from branchwise.formats.takeover import LearnedQuestion, Takeover, TrafficCase
from branchwise.lifecycle.takeover import choose_threshold, judge_takeover
from branchwise_pipelines.retrain.folder import Memory
from branchwise_pipelines.retrain.ledger import Ledger, Tally
from branchwise_pipelines.retrain.student import MAX_CHARACTERS, MAX_ROWS, QuestionRows
from endpoints import row
from learning_data import REQUESTS, Workload

REPLAYS = 100
KEY = "intent"
NOW = datetime.now(UTC)


def replay(seed: int, vectors_NH: np.ndarray, teachers_N: np.ndarray) -> tuple[float, float, float]:
    """Returns the worst student's true share of differences, the replay's own share, and the last reach."""
    rng = np.random.default_rng(seed)
    tally, memory, champion = Tally(id=KEY), Memory(), Takeover()
    ledger, rows = Ledger(questions={KEY: tally}), QuestionRows(KEY, tally, MAX_ROWS, MAX_CHARACTERS)
    ledger.questions[KEY] = tally
    answers_N, is_sure_N = teachers_N, np.zeros(len(teachers_N), bool)
    worst = differed = 0.0
    for number, state in enumerate(rng.integers(len(teachers_N), size=REQUESTS).tolist()):
        differs = bool(is_sure_N[state] and answers_N[state] != teachers_N[state])
        is_audit = rng.random() < tally.audit.choose_share(1 - champion.agreement)
        if is_sure_N[state] and not is_audit:
            differed += differs
            tally.add(None, NOW, champion)
            continue
        reason = "untrained" if not champion.taken else "audit" if is_audit else "unsure"
        teaching = Teaching(reason=reason, differs=differs)
        tally.add(teaching, NOW, champion)
        if tally.breaches:  # the teacher answers the rest
            break
        answer = SimpleNamespace(
            question=SimpleNamespace(outcomes=[str(teachers_N[state])]),
            probabilities=[1.0],
            teaching=teaching,
            answered_by="",
            warnings=[],
        )
        decision = SimpleNamespace(
            request_id=f"{seed} {number}", state=str(state), time=NOW, warnings=[], answers={KEY: answer}
        )
        rows.add(SimpleNamespace(decision=decision, known={}, disputed=()), KEY, "")
        if not ledger.count_new(champion, memory):
            continue

        memory = Memory(attempts=memory.attempts + 1, taught={KEY: (0, tally.taught)})
        taught, held_out = ([int(each.state) for each in part.rows] for part in (rows.taught, rows.random))
        inputs, targets = vectors_NH[taught], np.eye(teachers_N.max() + 1)[teachers_N[taught]]
        weights = np.linalg.solve(inputs.T @ inputs + 0.3 * np.eye(inputs.shape[1]), inputs.T @ targets)
        p_NK = softmax(15 * vectors_NH @ weights, 1)
        own_N, leads_N = p_NK.argmax(1), measure_leads(p_NK)
        tried = Takeover(attempt=memory.attempts, questions=[LearnedQuestion(id=KEY, key=KEY)])
        cases = [TrafficCase(key=KEY, state="", teacher=str(each)) for each in teachers_N[held_out]]
        found = choose_threshold(
            tried, tried.questions[0], cases, own_N[held_out].astype(str), leads_N[held_out]
        )
        tried.questions = [found]
        if judge_takeover(tried, champion).passed:
            champion, answers_N, is_sure_N = tried, own_N, leads_N >= found.min_lead
            worst = max(worst, (is_sure_N & (answers_N != teachers_N)).mean())
    return worst, differed / REQUESTS, is_sure_N.mean()


def check_promise(work: Workload) -> bool:
    vectors_NH = embed([{"text": state} for state in work.states], 0).astype(float)
    _, teachers_N = np.unique(
        [work.answers[state][KEY]["choice"] for state in work.states], return_inverse=True
    )
    worst, own, reach = np.array([replay(seed, vectors_NH, teachers_N) for seed in range(REPLAYS)]).T
    allowed = 1 - Takeover().agreement
    broken = int((worst > allowed).sum())
    figure = (
        f"{broken} had a student that broke it, and {(own > allowed).sum()} broke it in their own answers. "
        f"{own.mean():.2%} differed, and the last student answers {reach.mean():.0%}"
    )
    return row(f"{REPLAYS} replays", figure, "at most 5", broken <= 5)
