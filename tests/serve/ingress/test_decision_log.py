"""The endpoint's side of the log, on real folders and an S3-compatible store, without Ray."""

import asyncio
import gzip
import json
import random
import threading
from collections import Counter
from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import pytest

from branchwise import InputError, Request
from branchwise.contract.hashing import content_hash
from branchwise.formats.decision_log import (
    Decision,
    DecisionLog,
    Outcome,
    Received,
    new_request_id,
    read_lines,
)
from branchwise.loading.resolve import fetch_model
from branchwise_pipelines.feedback.outcome_files import add_outcomes
from branchwise_serve.ingress import decision_log
from branchwise_serve.ingress import decision_log as outcomes
from branchwise_serve.ingress.decision_log import DecisionLogger, OutcomeWriter
from branchwise_serve.ingress.exploration import explore
from branchwise_serve.ingress.refusal import Refusal
from branchwise_serve.observability.metrics import Monitor
from branchwise_serve.settings import DecisionSettings
from calling import REQUEST
from logged import match
from written import answer, response

EMAIL = {"EMAIL": r"\w+@\w+\.com"}


def alerts_of(monitor):
    return [message for message in monitor.watched.values() if message is not None]


@pytest.fixture(scope="module")
def model(backbone):
    return fetch_model(f"base:{backbone}")


@pytest.fixture
def monitor(tmp_path):
    return Monitor(tmp_path / "events")


def start(place, **given):
    log = DecisionLog.create(str(place), given.get("redact", {}))
    return log, DecisionSettings(location=str(place), flush_seconds=0.01, **given)


async def note(own, model, document=REQUEST, may_log=True, **more):
    request, request_id = Request(**document), new_request_id()
    body = response(request.questions) | more
    body, is_logged = await own.note(request_id, [model], request, len(json.dumps(document)), body, may_log)
    assert ("x_action" in body["answers"].get("colour", {})) == bool(own._settings.explore)
    return request_id, is_logged and body


def lines(log, kind):
    return [line for file in log.files(kind) for _, line in read_lines(file)]


def count(monitor, fate):
    return monitor.registry.get_sample_value("branchwise_logged_decisions_total", {"fate": fate})


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_nothing_that_a_pattern_matches_is_stored_and_redacted_options_still_get_their_labels(
    bucket, model, monitor
):
    log, settings = start(bucket / "log", redact=EMAIL)
    owner = {
        "type": "choice",
        "instructions": "For ann@x.com?",
        "criteria": {"ann@x.com": None, "bo@x.com": None},
    }

    async def run():
        own = DecisionLogger(settings, monitor)
        request_id, _ = await note(
            own, model, {"state": {"cy@x.com": ["dee@x.com"]}, "questions": {"owner": owner}}
        )
        await OutcomeWriter(settings).store(
            [Outcome(request_id=request_id, question="owner", label="bo@x.com")]
        )
        await own.close()

    asyncio.run(run())
    (decided,), (told,) = lines(log, "decisions"), lines(log, "outcomes")
    assert b"@" not in decided + told
    (case,), _ = match([Decision.model_validate_json(decided)], [Received.model_validate_json(told)])
    assert case.record().questions["owner"].gold() == 1


@pytest.mark.parametrize(
    ("question", "label", "gold"),
    [
        ({"type": "choice", "criteria": dict.fromkeys(["[N] (2)", "555123", "555124"])}, 555124, 2),
        ({"type": "score", "criteria": ["ask 555123", "ask 555124"]}, "ask 555124", 1),
        ({"type": "score", "criteria": ["1", "2"]}, 1, 1),
        ({"type": "score", "criteria": ["1", "2"]}, "1", 0),
        ({"type": "noul", "instructions": "Is it 555123?"}, "1", 1),
    ],
)
def test_redaction_hides_numbers_and_loses_no_label(tmp_path, model, monitor, question, label, gold):
    log, settings = start(tmp_path / "log", redact={"N": r"\d+"})

    async def run():
        request_id, _ = await note(
            own := DecisionLogger(settings, monitor), model, {"state": "a", "questions": {"q": question}}
        )
        await OutcomeWriter(settings).store([Outcome(request_id=request_id, question="q", label=label)])
        await own.close()

    asyncio.run(run())
    (decided,), (told,) = lines(log, "decisions"), lines(log, "outcomes")
    assert b"555124" not in decided + told
    (case,), _ = match([Decision.model_validate_json(decided)], [Received.model_validate_json(told)])
    assert case.record().questions["q"].gold() == gold
    assert case.decision.answers["q"].content_hash == content_hash(
        Request(state="", questions={"q": question}).questions["q"]
    )


PHONE = {"EMAIL": r"555-\d+"}  # under the name of another pattern


@pytest.mark.parametrize("route", ["HTTP", "file"])
@pytest.mark.parametrize(
    ("flags", "versions", "later_flags", "hidden"),
    [
        (EMAIL, PHONE, {}, [b"@x.com", b"555-"]),
        ({}, EMAIL | {"P": PHONE["EMAIL"]}, {}, [b"@x.com", b"555-"]),
        (EMAIL, {}, PHONE, [b"@x.com"]),
        ({}, {}, EMAIL, []),
        ({}, {}, PHONE, []),
    ],
)
def test_flags_and_the_version_redact_everything_and_outcomes_match_whatever_changed(
    tmp_path, model, monitor, route, flags, versions, later_flags, hidden
):
    log, settings = start(tmp_path / "log", redact=flags)
    menu = {"type": "choice", "instructions": "555-1 ann@x.com?", "criteria": {"a": "555-2", "555-3": None}}
    questions = {
        "is bo@x.com late": menu,
        "is cy@x.com late": {"type": "score", "criteria": ["no one", "dee@x.com"]},
        "555-4": {"type": "noul", "instructions": "Is it?"},
    }
    labels = dict(zip(questions, ["555-3", "dee@x.com", "yes"], strict=True))

    async def run():
        own, writer = DecisionLogger(settings, monitor), OutcomeWriter(settings)
        log.learn_patterns(versions)  # as a promotion does
        document = {"state": {"555-5": "eve@x.com"}, "questions": questions}
        request_id, _ = await note(own, replace(model, redaction=versions), document)
        journalled = b"".join(segment.path.read_bytes() for segment in log.segments())
        assert request_id.encode() in journalled and not any(text in journalled for text in hidden)
        DecisionLog.create(settings.location, later_flags)
        told = [{"request_id": request_id, "question": name, "label": one} for name, one in labels.items()]
        if route == "HTTP":
            await writer.store([Outcome(**one) for one in told])
        else:
            (tmp_path / "told.jsonl").write_text("\n".join(map(json.dumps, told)))
            add_outcomes(log, str(tmp_path / "told.jsonl"), [], None)
        await own.close()

    asyncio.run(run())
    (decided,), told = lines(log, "decisions"), lines(log, "outcomes")
    assert not any(text in b"".join([decided, *told]) for text in hidden)
    (case,), _ = match([Decision.model_validate_json(decided)], map(Received.model_validate_json, told))
    assert [question.gold() for question in case.record().questions.values()] == [1, 1, 1]


def test_one_versions_patterns_leave_anothers_decisions_alone(tmp_path, model, monitor):
    log, settings = start(tmp_path / "log")
    log.learn_patterns(EMAIL)

    async def run():
        own = DecisionLogger(settings, monitor)
        for version in (replace(model, redaction=EMAIL), model):
            await note(own, version, REQUEST | {"state": "ann@x.com"})
        await own.close()

    asyncio.run(run())
    assert [json.loads(line)["state"] for line in lines(log, "decisions")] == ["[EMAIL]", "ann@x.com"]


def test_a_decision_that_is_not_journalled_is_not_acknowledged_and_does_not_explore(tmp_path, model, monitor):
    log, settings = start(tmp_path / "log", explore={"colour": 0.2})
    request = Request(**REQUEST)
    body = response(request.questions)

    async def run():
        own = DecisionLogger(settings, monitor)
        replies = [await own.note(new_request_id(), [model], request, 1, body, False) for _ in range(50)]
        assert count(monitor, "dropped") == 0
        log.journal.touch()
        replies += [await own.note(new_request_id(), [model], request, 1, body) for _ in range(50)]
        await until(lambda: alerts_of(monitor))
        await own.close()
        return {(sent["answers"]["colour"]["x_action"], is_logged) for sent, is_logged in replies}

    assert asyncio.run(run()) == {("red", False)}
    assert (lines(log, "decisions"), count(monitor, "dropped")) == ([], 50)


def test_one_entry_that_cannot_be_made_is_dropped_alone(tmp_path, model, monitor):
    log, settings = start(tmp_path / "log")

    async def run():
        own = DecisionLogger(settings, monitor)
        assert await own.note(new_request_id(), [model], Request(**REQUEST), 1, {}) == ({}, False)
        await note(own, model)
        await own.close()

    asyncio.run(run())
    assert len(lines(log, "decisions")) == count(monitor, "written") == count(monitor, "dropped") == 1


def test_only_sampled_and_familiar_requests_explore_and_the_log_has_the_action_that_was_sent(
    tmp_path, model, monitor
):
    log, settings = start(tmp_path / "log", share=0.5, explore={"colour": 0.2})

    async def run():
        (own := DecisionLogger(settings, monitor))._rng.seed(0)
        warned = [
            (await note(own, model, x_warnings=[{"type": "script", "message": ""}]))[1] for _ in range(20)
        ]
        sent = dict([await note(own, model) for _ in range(400)])
        await own.close()
        return list(filter(None, warned)), {key: body for key, body in sent.items() if body}

    warned, sent = asyncio.run(run())
    assert warned and all(body["answers"]["colour"]["x_action"] == "review" for body in warned)
    logged = {own.request_id: own for own in map(Decision.model_validate_json, lines(log, "decisions"))}
    assert 170 < len(sent) == len(logged) - len(warned) < 230
    for request_id, body in sent.items():
        answers = logged[request_id].answers
        assert answers["colour"].action == body["answers"]["colour"]["x_action"]
        assert answers["colour"].propensities == {"red": 0.8, "green": 0.1, "blue": 0.1}
        assert answers["size"].propensities == {"0": 1}


def test_exploration_draws_as_it_says_and_leaves_out_the_implausible_and_review():
    rng, drawn, question = random.Random(0), Counter(), Request(**REQUEST).questions["colour"]
    for _ in range(4000):
        propensities = explore(given := answer(question, [0.19, 0.8, 0.01]), 0.1, rng)
        drawn[given["x_action"]] += 1 / 4000
    assert propensities == {"green": 0.9, "red": 0.1}
    assert drawn == pytest.approx(propensities, abs=0.015)
    given["x_action"] = "review"
    assert (explore(given, 0.2, rng), given["x_action"]) == ({"review": 1}, "review")


@pytest.mark.parametrize("fault", ["hangs", "is full"])
def test_a_bad_store_loses_nothing_acknowledged_and_a_full_journal_acknowledges_nothing(
    tmp_path, model, monitor, monkeypatch, fault
):
    (log, settings), append = start(tmp_path / "log"), DecisionLog.append
    was_tried, is_back = threading.Event(), threading.Event()

    def faulty(*arguments):
        was_tried.set()
        if not is_back.wait(60 if fault == "hangs" else 0):
            raise OSError("No space left on device")
        append(*arguments)

    monkeypatch.setattr(DecisionLog, "append", faulty)
    monkeypatch.setattr(decision_log, "MAX_JOURNAL_BYTES", 10_000)

    async def run():
        own = DecisionLogger(settings, monitor)
        noted = [await note(own, model)]
        await until(was_tried.is_set if fault == "hangs" else lambda: alerts_of(monitor))
        noted += [await note(own, model) for _ in range(49)]
        assert not (tmp_path / "log/decisions").exists()
        is_back.set()
        await until(lambda: not own._journal_bytes)
        noted.append(await note(own, model))
        assert noted[-1][1]
        await until(lambda: not alerts_of(monitor))
        await own.close()
        return [request_id for request_id, body in noted if body]

    kept = asyncio.run(run())
    assert [json.loads(line)["request_id"] for line in lines(log, "decisions")] == kept
    assert 0 < count(monitor, "dropped") == 51 - len(kept)


def test_outcomes_are_acknowledged_only_once_stored_and_share_a_file(tmp_path, monkeypatch):
    log, settings = start(tmp_path / "log")
    told = [Outcome(request_id=new_request_id(), question="q", was_right=True) for _ in range(30)]

    async def run():
        inbox = OutcomeWriter(settings)
        await asyncio.gather(*(inbox.store([own]) for own in told))
        assert (len(log.files("outcomes")), len(lines(log, "outcomes"))) == (1, 30)
        (tmp_path / "log/outcomes").rename(tmp_path / "moved")
        (tmp_path / "log/outcomes").touch()
        with pytest.raises(Refusal) as failed:
            await inbox.store(told)
        monkeypatch.setattr(outcomes, "STORING_SECONDS", 0.05)
        monkeypatch.setattr(DecisionLog, "append", lambda *_: threading.Event().wait(0.5))
        with pytest.raises(Refusal) as late:
            await inbox.store(told)
        return failed.value.status, late.value.status

    assert asyncio.run(run()) == (503, 503)


def test_retention_removes_whole_old_days_and_nothing_else(tmp_path):
    DecisionLog.create(str(tmp_path), EMAIL, days=7)
    log = DecisionLog.create(str(tmp_path), {})  # as at a restart without the flags
    assert log.manifest().redact == EMAIL
    for kind in ("decisions", "outcomes", "erased"):
        for day in ("2025-03-01", "2025-03-02", "mine"):
            log.append(kind, [], f"{day}/a.jsonl.gz")
    log.expire(today=date(2025, 3, 9))
    assert Counter(path.parent.name for path in tmp_path.rglob("*.gz")) == {
        "2025-03-01": 1,
        "2025-03-02": 3,
        "mine": 3,
    }
    assert (tmp_path / "erased/2025-03-01").is_dir()


def test_a_foreign_folder_a_newer_format_and_a_damaged_file_are_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="something other"):
        DecisionLog.create(str(tmp_path), {})
    with pytest.raises(InputError, match="not a decision log"):
        DecisionLog.open(str(tmp_path))
    file = DecisionLog.create(str(tmp_path / "log"), {}).root / "a.jsonl.gz"
    for content, message in (
        (gzip.compress(b'{"format_version": 2}'), "upgrade"),
        (gzip.compress(b"{}")[:-3], "damaged"),
    ):
        file.write_bytes(content)
        with pytest.raises(InputError, match=message):
            list(read_lines(file))


@pytest.mark.parametrize(("explored", "alerts"), [("colour", [0, 0, 0, 0]), ("color", [0, 0, 1, 0])])
def test_a_question_to_explore_that_nobody_asks_raises_an_alert_until_someone_does(
    tmp_path, model, monitor, monkeypatch, explored, alerts
):
    monkeypatch.setattr("branchwise_serve.ingress.decision_log.REQUESTS_TO_BE_ASKED", 3)
    _, settings = start(tmp_path / "log", explore={"colour": 0.1, explored: 0.1})
    late = REQUEST | {"questions": dict.fromkeys(("color", "colour"), REQUEST["questions"]["colour"])}

    async def counts():
        own, found = DecisionLogger(settings, monitor), []
        for document in (REQUEST, REQUEST, REQUEST, late):
            await note(own, model, document)
            found.append(sum("question color." in message for message in alerts_of(monitor)))
        await own.close()
        return found

    assert asyncio.run(counts()) == alerts


def test_a_pattern_that_runs_out_of_time_hides_the_whole_text_and_loses_no_entry(tmp_path, model, monitor):
    log, settings = start(tmp_path / "log", redact={"EMAIL": r"(\w|\w\w)+@\S+\.com"})

    async def run():
        own = DecisionLogger(settings, monitor)
        for state in ("0123456789abcdef" * 900 + " ada@example.com", "fine"):
            await note(own, model, REQUEST | {"state": state})
            assert own._make_inline(bytes) is None  # the pattern has been taken off the event loop
        await own.close()

    asyncio.run(run())
    assert [json.loads(line)["state"] for line in lines(log, "decisions")] == ["[EMAIL]", "fine"]


def test_with_a_seed_a_state_gets_the_same_draws_in_every_endpoint(tmp_path):
    async def draws(seed):
        settings = DecisionSettings(location=str(tmp_path), explore_seed=seed)
        logger = DecisionLogger(settings, Monitor(tmp_path / "monitor"))
        return [logger._exploring_rng(SimpleNamespace(state=state)).random() for state in ("a", "b", "a")]

    first = asyncio.run(draws(1))
    assert first == asyncio.run(draws(1)) != asyncio.run(draws(2))
    assert first[0] == first[2] != first[1]
