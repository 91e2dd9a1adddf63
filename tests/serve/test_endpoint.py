"""Versions loaded from MLflow by Ray Serve, called over HTTP. Two DeepSpeed workers trained one."""

import asyncio
import gzip
import json
import re
import shlex
import shutil
import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
import schemathesis
import yaml
from hypothesis import HealthCheck, given, settings
from typesafe_sdk import (
    AsyncTypeSafeClient,
    TypeSafeAuthenticationError,
    TypeSafeBadRequestError,
    TypeSafeClient,
)

from aliases import point
from answers import save_checkpoint, save_encoder_checkpoint
from branchwise import Decider, InputError
from branchwise.artifacts.dataset import Dataset
from branchwise.formats.decision_log import DecisionLog, read_lines
from branchwise.registry.aliases import Aliases
from branchwise.registry.transfer import import_version
from branchwise.registry.versions import Registry
from branchwise_pipelines.ingest.job import ingest
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_serve.control.routes import first_routes
from branchwise_serve.ports import claimable_port, reserved
from branchwise_serve.ray.deploy import serving
from branchwise_serve.settings import ServeSettings
from calling import (
    KEY,
    REQUEST,
    alerts,
    answered_by,
    call,
    command,
    jevcompat,
    metric,
    sdk_traffic,
    status,
    wait_for,
)
from pages import ROOT, blocks
from pinning import assert_pinned_json
from tiny import numbers
from toy_task import QUESTIONS, boxes, write_pile


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("endpoint")


@pytest.fixture(scope="module")
def live(backbone, folder):
    """Registers the versions of a second model, one a call."""

    def add(seed, change=lambda folder: None):
        change(
            own := save_checkpoint(folder / f"live-{seed}", backbone, "live", seed, temperature=1 + seed / 10)
        )
        return import_version(Registry(), own).uri

    point(add(0))
    return add


@pytest.fixture(scope="module")
def url(trained, live, folder):
    point(trained["model"])
    (folder / "keys").write_text(f"{KEY}\nslow-key 0.01\nteacher-key 10\n")
    own = ServeSettings(
        keys_file=folder / "keys",
        log=folder / "log",
        aliases={"jev-1": "boxes"},
        decisions={
            "location": str(folder / "decisions"),
            "flush_seconds": 0.2,
            "redact": {"SECRET": "s3cret"},
        },
        poll_seconds=0.3,
        queue_tokens=100_000,
        queue_seconds=120,
    )
    with serving(
        first_routes(["models:/boxes@champion", "models:/live@champion"]), claimable_port(0), own
    ) as (url, _):
        yield url


@pytest.fixture
def sdk(url):
    with TypeSafeClient(base_url=url, api_key=KEY, timeout=120) as client:
        yield client


def test_the_official_sdk_reads_all_three_answer_types(url, sdk):
    async def ask():
        async with AsyncTypeSafeClient(base_url=url, api_key=KEY) as client:
            return await client.system_one(state=REQUEST["state"], questions=QUESTIONS)

    for response in (sdk.system_one(state=REQUEST["state"], questions=QUESTIONS), asyncio.run(ask())):
        assert (response.model, response.answers["colour"].choice) == ("boxes/1", "blue")
        assert response.answers["size"].score > 1.5
        assert response.answers["round"].noul > 0.5
        assert response.usage.input_tokens > 0
        assert response.raw_http_response.json()["answers"]["round"]["x_action"] == "true"


def test_the_openai_package_gets_the_same_probabilities_and_reads_errors(url):
    colour, size, is_round = QUESTIONS.values()
    questions = [
        {
            "type": "choice",
            "name": "colour",
            "instructions": colour["instructions"],
            "choices": [{"value": name} for name in colour["criteria"]],
        },
        {
            "type": "score",
            "instructions": size["instructions"],
            "levels": [{"label": name} for name in size["criteria"]],
        },
        {"type": "predicate", "name": "round", "instructions": is_round["instructions"]},
    ]
    _, expected, _ = call(url, REQUEST)
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, _strict_response_validation=True) as client:
        ask = partial(client.decisions.create, model="boxes", input=REQUEST["state"], questions=questions)
        decision = ask()
        with pytest.raises(openai.BadRequestError, match="Did you mean 'boxes'") as unknown:
            ask(model="boxs")
        with pytest.raises(openai.BadRequestError) as invalid:
            ask(questions=[questions[0] | {"choices": []}])
        with pytest.raises(openai.AuthenticationError):
            ask(extra_headers={"Authorization": "Bearer wrong"})
    assert (unknown.value.code, invalid.value.param) == ("api_usage_error", "questions[0].choices")
    choice, score, predicate = decision.answers
    chances = [each.probability for each in (*choice.probabilities, *score.probabilities, predicate)]
    theirs = [number for each in expected["answers"].values() for number in numbers(each)]
    assert chances == pytest.approx(theirs, abs=1e-5)
    assert (choice.choice, score.name, score.probabilities[2].label) == ("blue", None, "large")
    assert (score.score, predicate.x_action) == (
        pytest.approx(expected["answers"]["size"]["score"], abs=1e-5),
        "true",
    )
    assert (decision.model, decision.usage.total_tokens) == ("boxes/1", expected["usage"]["input_tokens"])


def test_the_openai_package_lists_the_models_that_the_official_sdk_does(url, sdk):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, _strict_response_validation=True) as client:
        listed = list(client.models.list())
        assert [model.id for model in listed] == [card.name for card in sdk.models.list().models]
        assert [client.models.retrieve(model.id) for model in listed] == listed
        with pytest.raises(openai.NotFoundError, match="Did you mean 'boxes'") as unknown:
            client.models.retrieve("boxs")
        assert unknown.value.code == "model_not_found"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.retrieve("boxes")


def test_the_console_and_all_that_it_names_need_no_key(url):
    waiting, seen = ["/", "/docs"], set()
    while waiting:
        seen.add(path := waiting.pop())
        code, text, headers = call(url, path=path, key="")
        assert code == 200 and "default-src 'none'" in headers["content-security-policy"]
        waiting += {f"/console/{name}" for name in re.findall(r'"(?:console|\.)/(\w+\.\w+)"', text)} - seen
    assert len(seen) == len(list((ROOT / "serve_app/branchwise_serve/console/static").iterdir()))


def test_it_teaches_over_http_within_its_keys_limit_and_never_sees_what_is_redacted(
    url, folder, backbone, tmp_path, monkeypatch
):
    monkeypatch.setenv("BRANCHWISE_TEACHER_KEY", "teacher-key")
    colours = {f"{text} 555-0199": colour for text, colour in boxes(40).items()}
    keys = {"teacher": {"url": url, "model": "boxes"}, "redact": {"PHONE": r"555-\d+"}}
    place, manifest = ingest(
        load_recipe(write_pile(tmp_path, backbone, [(text, "") for text in colours], **keys))
    )
    assert manifest.taught == {f"boxes/1 at {url}": 40}
    records = [record for _, record in Dataset(place).records("train")]
    assert all(sum(record.questions["colour"].target.values()) == pytest.approx(1) for record in records)

    def seen():
        files = DecisionLog.open(str(folder / "decisions")).files("decisions")
        return b"".join(line for file in files for _, line in read_lines(file))

    wait_for(lambda: seen().count(b"[PHONE]") >= 40)
    assert seen().count(b"[PHONE]") == 40 and b"555-0199" not in seen()
    assert metric(url, "requests_total", status="429")


def test_the_sdk_lists_models_and_sends_zstd(sdk):
    names = [model.name for model in sdk.models.list().models]
    assert names == [
        "boxes/1",
        "boxes@champion",
        "boxes",
        "jev-latest",
        "live/1",
        "live@champion",
        "live",
        "jev-1",
    ]
    for name in names:
        response = sdk.system_one(model=name, state="the box " * 300, questions=QUESTIONS)
        assert response.model == ("live/1" if "live" in name else "boxes/1")
        assert response.raw_http_response.request.headers["content-encoding"] == "zstd"


def test_the_docs_examples_run(url, capsys):
    for page in ("api.md", "feedback.md"):
        for code in blocks(ROOT / "docs" / page, "python"):
            exec(code.replace("http://127.0.0.1:8000", url).replace('"local"', repr(KEY)), {})
    probability, by_openai, stored = capsys.readouterr().out.splitlines()
    assert (0 < float(probability) < 1, stored) == (True, "{'stored': 1}")
    assert float(by_openai) == pytest.approx(float(probability), abs=1e-5)

    (curl,) = (block for block in blocks(ROOT / "README.md", "sh") if block.startswith("curl"))
    (shown,) = map(json.loads, blocks(ROOT / "README.md", "json"))
    answers = call(url, json.loads(shlex.split(curl)[-1]))[1]["answers"]
    # This model did not train on the demo's questions, and says so.
    assert {name: own.keys() - {"x_action", "x_warnings"} for name, own in answers.items()} == {
        name: own.keys() for name, own in shown["answers"].items()
    }


def test_jevcompat_with_keys(url, tmp_path):
    assert re.search(r"32/32.*15/15", jevcompat(url, tmp_path, has_keys=True), re.DOTALL)


def test_text_past_the_limit_is_refused(sdk):
    with pytest.raises(TypeSafeBadRequestError, match="max_tokens_exceeded"):
        sdk.system_one(state="red " * 40_000, questions=QUESTIONS)


def test_concurrent_requests_share_a_pass_and_get_their_own_versions_answers(url):
    names = ["boxes", "boxes", "live"]
    requests = [
        REQUEST | {"model": names[n % 3], "state": f"{n // 3} {'the box ' * 100} red"} for n in range(36)
    ]
    with ThreadPoolExecutor(36) as pool:
        replies = list(pool.map(lambda request: call(url, request), requests))
    assert max(int(headers["x-branchwise-pack-requests"]) for _, _, headers in replies) > 1
    deciders = {name: Decider.load(f"models:/{name}@champion") for name in set(names)}
    for request, (_, body, _) in zip(requests, replies, strict=True):
        alone = deciders[request["model"]].decide(request)
        assert body.get("x_warnings") == alone.get("x_warnings")
        for key, answer in alone["answers"].items():
            assert numbers(body["answers"][key]) == pytest.approx(numbers(answer), abs=1e-5)


def test_keys_are_checked_limited_and_rotated(url, folder):
    with (
        pytest.raises(TypeSafeAuthenticationError),
        TypeSafeClient(base_url=url, api_key="new-key") as client,
    ):
        client.models.list()
    assert call(url, b"{", key="")[0] == call(url, path="/status", key="é")[0] == 401
    assert [
        call(url, path=path, key="")[0] for path in ("/health", "/ready", "/metrics", "/openapi.json")
    ] == [200] * 4
    first, (code, body, headers) = (call(url, REQUEST, key="slow-key") for _ in range(2))
    assert (first[0], code, body["detail"]["error_type"]) == (200, 429, "rate_limit_error")
    assert 50 < int(headers["retry-after-ms"]) / 1000 <= int(headers["retry-after"]) <= 100
    (folder / "keys").write_text(f"{KEY}\nnew-key\n")
    wait_for(lambda: call(url, REQUEST, key="new-key")[0] == 200)
    assert call(url, REQUEST, key="slow-key")[0] == 401
    (folder / "keys").write_text(f"not a key\n{KEY}\n")
    wait_for(lambda: alerts(url) == {"keys_unreadable"})
    wait_for(lambda: call(url, REQUEST, key="new-key")[0] == 401, 30)
    (folder / "keys").write_text(f"{KEY}\n")
    wait_for(lambda: not alerts(url))


@pytest.mark.parametrize(
    ("sent", "code", "error_type"),
    [
        ({"body": REQUEST | {"model": "other"}}, 400, "api_usage_error"),
        ({"body": REQUEST | {"assets": {"a": "b"}}}, 400, "api_usage_error"),
        ({"body": b"not zstd", "headers": {"Content-Encoding": "zstd"}}, 400, "api_usage_error"),
        (
            {"body": gzip.compress(b" " * 2**26), "headers": {"Content-Encoding": "gzip"}},
            413,
            "request_too_large",
        ),
        ({"body": b" ", "headers": {"Content-Length": str(2**26)}}, 413, "request_too_large"),
        ({"body": b" " * 34_000_000}, 413, "request_too_large"),
        ({"body": REQUEST, "headers": {"Content-Type": "text/plain"}}, 415, "unsupported_media_type"),
        ({"path": "/nowhere"}, 404, "not_found"),
        ({}, 405, "method_not_allowed"),
    ],
)
def test_errors_have_the_sdks_shape(url, sent, code, error_type):
    got, body, _ = call(url, **sent)
    assert (got, body["detail"]["error_type"]) == (code, error_type)


@pytest.mark.parametrize(
    ("body", "loc"),
    [
        (b"{", ["body"]),
        (REQUEST | {"state": "\ud800"}, ["body"]),
        (REQUEST | {"model": None}, ["body", "model"]),
        (
            REQUEST | {"questions": {"crew": {"type": "choice"}}},
            ["body", "questions", "crew", "choice", "criteria"],
        ),
    ],
)
def test_an_invalid_request_names_its_field_and_echoes_no_data(url, body, loc):
    code, reply, _ = call(url, body)
    assert (code, reply["detail"][0]["loc"]) == (422, loc)
    assert set(reply["detail"][0]) == {"loc", "msg", "type"}


@pytest.mark.parametrize(
    ("route", "examples"),
    [("/v1/systemone", 120), ("/v1/systemone/batch", 30), ("/v1/outcomes", 120), ("/v1/decisions", 40)],
)
def test_schemathesis_finds_no_5xx_and_no_reply_that_the_document_forbids(url, route, examples):
    config = schemathesis.Config.from_dict({"seed": 0, "generation": {"mode": "all"}})
    schema, codes = schemathesis.openapi.from_url(f"{url}/openapi.json", config=config), set()
    names = (
        "not_a_server_error",
        "status_code_conformance",
        "response_schema_conformance",
        "response_headers_conformance",
    )
    operation = schema[route]["POST"]

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy() | operation.as_strategy(schemathesis.GenerationMode.NEGATIVE))
    def check(case):
        checks = [getattr(schemathesis.checks, name) for name in names]
        codes.add(
            case.call_and_validate(headers={"Authorization": f"Bearer {KEY}"}, checks=checks).status_code
        )

    check()
    assert {200, 400 if route == "/v1/decisions" else 422} <= codes


def test_the_log_has_the_request_id_and_neither_the_state_nor_the_key(url, folder):
    before = metric(url, "guard_warnings_total", type="script", model="boxes/1")
    _, _, headers = call(url, REQUEST | {"state": "секрет private"})
    text = (folder / "log").read_text()
    (line,) = [
        own
        for own in map(json.loads, text.splitlines())
        if own.get("request_id") == headers["x-typesafe-request-id"]
    ]
    assert (line["status"], line["model"], line["warnings"]) == (200, "boxes/1", ["script"])
    assert "private" not in text and KEY not in text
    assert metric(url, "guard_warnings_total", type="script", model="boxes/1") == before + 1


def test_a_decision_is_logged_and_an_acknowledged_outcome_is_in_the_store(url, folder):
    _, body, headers = call(url, REQUEST | {"state": "the s3cret box large blue round"})
    request_id, log = headers["x-typesafe-request-id"], DecisionLog.open(str(folder / "decisions"))

    def stored(kind):
        return [json.loads(line) for f in log.files(kind) for own, line in read_lines(f) if own == request_id]

    told = {"request_id": request_id, "question": "colour", "label": "blue"}
    assert call(url, {"outcomes": [told]}, "/v1/outcomes", key="")[0] == 401
    assert call(url, {"outcomes": [told, told | {"label": None}]}, "/v1/outcomes")[0] == 422
    assert call(url, {"outcomes": [told]}, "/v1/outcomes")[:2] == (200, {"stored": 1})
    assert [own["label"] for own in stored("outcomes")] == ["blue"]
    (decision,) = wait_for(lambda: stored("decisions"))
    assert (headers["x-branchwise-logged"], decision["model"]) == ("true", "models:/boxes/1")
    assert decision["state"] == "the [SECRET] box large blue round"
    assert decision["answers"]["colour"]["probabilities"] == [
        *body["answers"]["colour"]["probabilities"].values()
    ]
    assert decision["answers"]["round"]["propensities"] == {body["answers"]["round"]["x_action"]: 1}


def test_a_trial_is_answered_and_not_logged(url, folder):
    code, _, headers = call(url, REQUEST, headers={"x-branchwise-log": "false"})
    assert (code, headers["x-branchwise-logged"]) == (200, "false")
    files = DecisionLog.open(str(folder / "decisions")).files("decisions")
    assert headers["x-typesafe-request-id"] not in {own for file in files for own, _ in read_lines(file)}


def test_review_is_also_signalled_in_a_header(url):
    assert "x-branchwise-review" not in call(url, REQUEST | {"questions": {"size": QUESTIONS["size"]}})[2]
    request = REQUEST | {"state": "секрет", "questions": {"é,\r\n": QUESTIONS["round"]}}
    _, body, headers = call(url, request)
    assert (body["answers"]["é,\r\n"]["x_action"], headers["x-branchwise-review"]) == (
        "review",
        "%C3%A9%2C%0D%0A",
    )


def test_no_call_fails_across_a_promotion_a_rollback_and_versions_that_must_not_serve(url, live, mlflow):
    def poison(folder):
        head = folder / "head.safetensors"
        head.write_bytes(head.read_bytes()[:-4096] + b"\xff" * 4096)

    second, poisoned, cut = live(1), live(2, poison), live(3)
    shutil.rmtree(Path(Registry().resolve(cut).source.removeprefix("file://")) / "adapter")
    with sdk_traffic(url, "live", retries=False) as replies:
        point(second)
        answered_by(replies, "live/2")
        for bad, why in ((poisoned, "non-finite"), (cut, "is missing")):
            point(bad)
            wait_for(lambda why=why: any(why in alert["message"] for alert in status(url)["alerts"]))
            assert metric(url, "alert", reason="load_failed") == 1
            answered_by(replies, "live/2")
            Aliases(Registry(), "live").roll_back("champion", None)
        mlflow.set_registered_model_alias("live", "champion", "1")
        wait_for(lambda: alerts(url) == {"not_gated"})
        answered_by(replies, "live/2")
        for _ in range(2):
            Aliases(Registry(), "live").roll_back("champion", None)
        answered_by(replies, "live/1")
        assert alerts(url) == set()
    expected = {
        name: Decider.load(f"models:/{name}").decide(REQUEST)["answers"] for name in ("live/1", "live/2")
    }
    for reply in replies:
        assert reply.answers["round"].noul == pytest.approx(expected[reply.model]["round"]["noul"], abs=1e-5)


def test_a_shadow_never_answers_and_a_canary_takes_its_share(url, live, capsys, monkeypatch):
    monkeypatch.setenv("BRANCHWISE_API_KEY", KEY)
    name = (candidate := live(4)).removeprefix("models:/")

    def report(is_shadow):
        own = command(capsys, "models", "canary", "live", "--url", url)["canary"]
        return own and own["is_shadow"] == is_shadow and own["questions"] >= 60 and own

    with sdk_traffic(url, "live", retries=False) as replies:
        command(capsys, "models", "canary", candidate, "--shadow")
        found = wait_for(lambda: report(is_shadow=True))
        assert {reply.model for reply in replies} == {"live/1"}
        assert_pinned_json("models-canary-report", command(capsys, "models", "canary", "live", "--url", url))
        command(capsys, "models", "canary", candidate, "--share", 0.5, "--force", "--reason", "a test")
        wait_for(lambda: report(is_shadow=False))
        assert {reply.model for reply in replies[-30:]} == {"live/1", name}
        assert command(capsys, "models", "canary", "live", "--stop") == {"stopped": candidate}
        wait_for(lambda: status(url)["models"][1]["canary"] is None)
    first, second = (
        Decider.load(uri).decide(REQUEST)["answers"].values() for uri in ("models:/live/1", candidate)
    )

    def winner(answer):
        return (
            answer["noul"] > 0.5 if answer["type"] == "noul" else numbers(answer).index(max(numbers(answer)))
        )

    differing = sum(winner(a) != winner(b) for a, b in zip(first, second, strict=True))
    assert found["disagreement"] == pytest.approx(differing / 3) and differing
    assert (found["candidate"]["errors"], found["candidate"]["p95_ms"] > 0) == (0, True)


def test_a_hang_up_is_a_499(url, folder):
    before = metric(url, "requests_total", status="499")
    body = json.dumps(REQUEST | {"state": "red " * 20_000}).encode()
    head = (
        f"POST /v1/systemone HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    for sent, pause in ((body[:100], 0.2), (body, 0), (body, 0.05)):
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
            connection.sendall(head.encode() + sent)
            time.sleep(pause)
    wait_for(lambda: metric(url, "requests_total", status="499") == before + 3, 30)
    assert metric(url, "requests_total", status="500") == 0


def test_the_routes_and_the_header_of_serves_proxy_are_still_there(url):
    with urllib.request.urlopen(f"{url}/-/healthz") as response:
        assert response.read() == b"success"
    assert call(url, REQUEST, headers={"X-Request-Id": "mine"})[2]["x-request-id"] == "mine"


def test_a_second_endpoint_cannot_share_the_port(url):
    with pytest.raises(InputError, match="Cannot listen"):
        claimable_port(urlsplit(url).port)
    with pytest.raises(InputError, match="Another endpoint"), reserved(urlsplit(url).port, "127.0.0.1"):
        pass


def test_a_probe_may_use_head(url):
    with urllib.request.urlopen(urllib.request.Request(f"{url}/ready", method="HEAD")) as response:
        assert (response.status, response.read()) == (200, b"")


def test_bench_finds_a_keys_rate_limit(url, folder, capsys, monkeypatch):
    (folder / "keys").write_text(f"{KEY}\nbench-key 8\n")
    wait_for(lambda: call(url, REQUEST, key="bench-key")[0] == 200)
    monkeypatch.setenv("BRANCHWISE_API_KEY", "bench-key")
    result = command(capsys, "bench", url, "--seconds", 1, "--latency-ms", 60_000, "--max-rate", 30)
    assert 2 < result["rate"] < 16
    assert_pinned_json("bench", result | {"trials": result["trials"][:1]})


def test_the_dashboard_and_the_alerts_use_real_metrics_and_the_docs_explain_each_alert(url):
    call(url, REQUEST)
    types = re.findall(r"# TYPE (\w+) (\w+)", call(url, path="/metrics")[1])
    real = {
        name + end
        for name, kind in types
        for end in (("_bucket", "_sum", "_count") if kind == "histogram" else ("",))
    }
    rules = yaml.safe_load((ROOT / "serve_app/monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((ROOT / "serve_app/monitoring/dashboard.json").read_text())["panels"]
    for queries in (rules, [target for panel in panels for target in panel["targets"]]):
        used = {name for query in queries for name in re.findall(r"branchwise_\w+", query["expr"])}
        assert len(used) > 3 and used <= real
    assert all(f"`{rule['alert']}`" in (ROOT / "docs/serving.md").read_text() for rule in rules)


def test_a_models_questions_are_listed_and_asked_by_id(url):
    listed = call(url, path="/v1/models")[1]["models"][0]["x_questions"]
    assert list(listed) == list(QUESTIONS) and listed["round"]["costs"] == {"false_alarm": 1, "miss": 9}
    asking = {"model": "boxes", "state": REQUEST["state"]}
    by_id, expand = (call(url, asking | more)[1] for more in ({"x_ask": "all"}, {"questions": listed}))
    assert by_id["usage"] == expand["usage"] and by_id["answers"]["round"]["x_action"] == "true"
    code, body, _ = call(url, asking | {"x_ask": ["color"]})
    assert code == 400 and "Did you mean 'colour'" in body["detail"]["message"]

    before = metric(url, "question_warnings_total", type="costs_lost")
    reworded = {"round": {"type": "noul", "instructions": "is it a ball"}}
    assert call(url, asking | {"questions": reworded})[1]["answers"]["round"]["x_action"] == "review"
    assert metric(url, "question_warnings_total", type="costs_lost") == before + 1


def test_no_call_fails_in_rollouts_from_one_family_to_the_other_and_back(url, live, backbone_of, folder):
    versions = [
        import_version(
            Registry(), save_encoder_checkpoint(folder / layout, backbone_of(kind), layout, "live")
        ).uri
        for kind, layout in (("bert", "apart"), ("modernbert", "joint"))
    ]
    versions.append(live(9))
    with sdk_traffic(url, "live", retries=False, threads=4, pause=0.02) as replies:
        for uri in versions:
            point(uri)
            answered_by(replies, uri.removeprefix("models:/"))
    for uri in versions:
        expected = Decider.load(uri).decide(REQUEST)
        nouls = [reply.answers["round"].noul for reply in replies if reply.model == expected["model"]]
        assert nouls == pytest.approx([expected["answers"]["round"]["noul"]] * len(nouls), abs=1e-5)
