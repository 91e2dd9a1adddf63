"""What a collector gets from an ingress with real HTTP, links and a model."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from anyio.from_thread import start_blocking_portal
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from answers import save_encoder_checkpoint, write_records
from branchwise.lifecycle.escalate import set_escalation
from branchwise_serve.control.keys import hash_key
from branchwise_serve.control.routes import first_routes
from branchwise_serve.observability.traces import start_traces
from branchwise_serve.settings import ServeSettings
from calling import KEY, call, wait_for
from collecting import CALLERS_SPAN, TRACE_ID, TRACEPARENT, collecting
from in_memory import in_one_process
from mock_teacher import mock_teacher
from toy_task import QUESTIONS, boxes

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
# The model was not trained on this question, so it escalates.
REQUEST = {
    "model": "jev-latest",
    "state": "a private state",
    "questions": {"private id": {"type": "noul", "instructions": "a private question"}},
}


@pytest.fixture(scope="module")
def escalating(backbone_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    model = str(save_encoder_checkpoint(folder / "small", backbone_of("bert"), "apart", "traced"))
    questions = {"colour": QUESTIONS["colour"] | {"label": "blue"}}
    data = write_records(
        folder / "data.jsonl", [{"state": one, "questions": questions} for one in boxes(100)]
    )
    with mock_teacher() as teacher:
        set_escalation(model, data, teacher.url, 0.25, None, is_dry_run=False)
        yield first_routes([model]), teacher


@pytest.fixture
def collector(monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv(ENDPOINT, collector.url)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        yield collector


@contextmanager
def served(routes):
    endpoint = in_one_process(routes, ServeSettings(key_digests={hash_key(KEY): None}))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(endpoint) as running:
        yield f"http://127.0.0.1:{running.port}", running


def test_a_trace_goes_on_through_the_endpoint_and_holds_nothing_private(escalating, collector, monkeypatch):
    routes, teacher = escalating
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=triage")
    with served(routes) as (url, running):
        status, _, headers = call(url, REQUEST, "/v1/systemone?private=1", TRACEPARENT)
        assert status == 200
        wait_for(lambda: len(collector.spans) == 2, 30)
        client, server = collector.spans
        assert {span.raw.trace_id.hex() for span in collector.spans} == {TRACE_ID}
        assert (server.raw.name, server.raw.kind) == ("POST /v1/systemone", Span.SPAN_KIND_SERVER)
        assert (server.raw.parent_span_id.hex(), client.raw.parent_span_id) == (
            CALLERS_SPAN,
            server.raw.span_id,
        )
        assert teacher.calls[-1].traceparent == f"00-{TRACE_ID}-{client.raw.span_id.hex()}-01"
        assert server.resource["service.name"] == "triage"
        expected = {
            "http.request.method": "POST",
            "http.route": "/v1/systemone",
            "http.response.status_code": 200,
            "url.scheme": "http",
            "server.port": running.port,
            "branchwise.model": routes[0].model.name,
            "branchwise.request_id": headers["x-typesafe-request-id"],
        }
        assert expected.items() <= server.attributes.items()
        phases = dict(phase.split(";dur=") for phase in headers["server-timing"].split(", "))
        assert {"queue", "escalate"} <= phases.keys()
        for phase, ms in phases.items():
            assert server.attributes[f"branchwise.{phase}_ms"] == pytest.approx(float(ms), abs=0.11)

        async def fail(job):
            raise ValueError(job.states)

        unsampled = {"traceparent": TRACEPARENT["traceparent"][:-1] + "0"}
        assert call(url, REQUEST, headers=unsampled)[0] == call(url, path="/health")[0] == 200
        monkeypatch.setattr(teacher, "reply", lambda body: (400, body, {}))
        assert call(url, REQUEST, headers={"traceparent": "nonsense"})[0] == 200
        assert call(url, REQUEST, key="a private key")[0] == 401
        assert call(url, REQUEST | {"model": "private"})[0] == 400
        for replica in running.replicas.values():
            replica._links._decide = fail
        assert call(url, REQUEST)[0] == 500
        wait_for(lambda: len(collector.spans) >= 7, 30)
    later = collector.spans[2:]
    assert [span.attributes.get("error.type") for span in later] == ["refused", None, None, None, "500"]
    assert [span.raw.status.code == Status.STATUS_CODE_ERROR for span in later] == [1, 0, 0, 0, 1]
    assert len({span.raw.trace_id for span in later} - {server.raw.trace_id}) == 4
    sent = b"".join(post.body for post in collector.posts)
    assert not [text for text in ("private", KEY, hash_key(KEY)[:8]) if text.encode() in sent]


def test_requests_are_answered_while_the_collector_hangs(escalating, collector, monkeypatch):
    for name, value in {"BSP_MAX_QUEUE_SIZE": 4, "BSP_MAX_EXPORT_BATCH_SIZE": 2}.items():
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    collector.is_answering.clear()
    with served(escalating[0]) as (url, _):
        assert call(url, REQUEST)[0] == 200
        wait_for(lambda: collector.posts, 30)
        assert {call(url, REQUEST)[0] for _ in range(10)} == {200}
        assert (len(collector.posts), collector.spans) == (1, [])
        collector.is_answering.set()


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        (ENDPOINT, "", None),
        ("OTEL_SDK_DISABLED", "true", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        (ENDPOINT, "127.0.0.1:1", "must start with http://"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "http/protobuf"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1", "max_queue_size"),
    ],
)
def test_nothing_is_traced_without_a_usable_collector(collector, monkeypatch, caplog, name, value, warning):
    monkeypatch.setenv(name, value)
    assert start_traces() is None
    assert warning in caplog.text if warning else not caplog.text


def test_with_no_collector_the_library_is_not_even_imported():
    code = (
        "import sys; from branchwise_serve.observability.traces import start_traces;"
        "sys.exit(start_traces() is not None or 'opentelemetry' in sys.modules)"
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    subprocess.run([sys.executable, "-c", code], env=variables | {"OTEL_TRACES_EXPORTER": "otlp"}, check=True)
