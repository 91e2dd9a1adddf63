"""A version trained by two DeepSpeed workers, loaded from MLflow by Ray Serve, called over HTTP."""

import gzip
import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from typesafe_sdk import TypeSafeBadRequestError, TypeSafeClient

from aliases import point
from branchwise import Decider
from branchwise.locate import locate
from branchwise.model.spec import DEFAULT_ENGINE
from branchwise_serve.app import claimable_port, replica_options, serving
from tiny import numbers
from toy_task import QUESTIONS

REQUEST = {"model": "jev-latest", "state": "the box large blue round", "questions": QUESTIONS}


@pytest.fixture(scope="module")
def url(trained):
    point(trained["model"])
    with serving(
        [locate("models:/boxes@champion")], claimable_port(0), DEFAULT_ENGINE, max_replicas=2
    ) as url:
        yield url


@pytest.fixture
def sdk(url):
    with TypeSafeClient(base_url=url, api_key="local") as client:
        yield client


def call(url, body=None, path="/v1/systemone", headers=()):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(url + path, data, {"Content-Type": "application/json", **dict(headers)})
    try:
        response = urllib.request.urlopen(request, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        assert response.headers["x-typesafe-request-id"].startswith("req_")
        return response.status, json.load(response), response.headers


def test_the_official_sdk_reads_all_three_answer_types(sdk):
    response = sdk.system_one(state=REQUEST["state"], questions=QUESTIONS)
    assert response.model == "boxes/1"
    assert response.answers["colour"].choice == "blue"
    assert response.answers["size"].score > 1.5
    assert response.answers["round"].noul > 0.5
    assert response.usage.input_tokens > 0


def test_the_sdk_lists_models_and_sends_compressed_bodies(sdk):
    names = [model.name for model in sdk.models.list().models]
    assert names == ["boxes/1", "boxes@champion", "boxes", "jev-latest"]
    for name in names:
        assert (
            sdk.system_one(model=name, state="the box " * 300, questions=QUESTIONS).usage.input_tokens > 600
        )


def test_text_past_the_limit_is_refused(sdk):
    with pytest.raises(TypeSafeBadRequestError, match="max_tokens_exceeded"):
        sdk.system_one(state="red " * 40_000, questions=QUESTIONS)


def test_concurrent_requests_share_a_pass_and_get_their_own_answers(url, trained):
    requests = [REQUEST | {"state": f"{number} {'the box ' * 100} small red"} for number in range(32)]
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda request: call(url, request), requests))
    shared = [int(headers["x-branchwise-pack-requests"]) for _, _, headers in replies]
    assert 1 < max(shared) <= 2048 // 200

    decider = Decider.load(trained["model"])
    for request, (_, body, _) in zip(requests, replies, strict=True):
        for key, alone in decider.decide(request)["answers"].items():
            assert numbers(body["answers"][key]) == pytest.approx(numbers(alone), abs=1e-5)


def test_ready(url):
    assert call(url, path="/ready")[:2] == (200, {"ready": True})


@pytest.mark.parametrize(
    ("sent", "status", "error_type"),
    [
        ({"body": REQUEST | {"model": "other"}}, 400, "api_usage_error"),
        ({"body": REQUEST | {"assets": {"a": "b"}}}, 400, "api_usage_error"),
        ({"body": b"not zstd", "headers": {"Content-Encoding": "zstd"}}, 400, "api_usage_error"),
        (
            {"body": gzip.compress(b" " * 2**26), "headers": {"Content-Encoding": "gzip"}},
            413,
            "request_too_large",
        ),
        ({"body": REQUEST, "headers": {"Content-Type": "text/plain"}}, 415, "unsupported_media_type"),
        ({"path": "/nowhere"}, 404, "not_found"),
        ({}, 405, "method_not_allowed"),
    ],
)
def test_errors_have_the_sdks_shape(url, sent, status, error_type):
    got, body, _ = call(url, **sent)
    assert (got, body["detail"]["error_type"]) == (status, error_type)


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
    status, reply, _ = call(url, body)
    assert (status, reply["detail"][0]["loc"]) == (422, loc)
    assert set(reply["detail"][0]) == {"loc", "msg", "type"}


def test_serve_runs_the_model_as_an_autoscaled_deployment(url):
    from ray.serve.context import _get_global_client

    deployment = _get_global_client().get_serve_details()["applications"]["branchwise"]["deployments"][
        "model-0"
    ]
    scaling = deployment["deployment_config"]["autoscaling_config"]
    assert (scaling["min_replicas"], scaling["max_replicas"]) == (1, 2)


@pytest.mark.parametrize(
    ("cores", "gpus", "replicas", "each"), [(2, 0, 1, (2, 0)), (16, 0, 4, (4, 0)), (16, 2, 2, (8, 1))]
)
def test_replicas_take_a_gpu_each_or_divide_the_cores(cores, gpus, replicas, each):
    options = replica_options(1, None, cores, gpus)
    assert options["autoscaling_config"]["max_replicas"] == replicas
    assert (options["ray_actor_options"]["num_cpus"], options["ray_actor_options"]["num_gpus"]) == each
