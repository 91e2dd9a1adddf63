"""An OpenTelemetry collector on loopback, which takes OTLP over HTTP."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE_ID, CALLERS_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = {"traceparent": f"00-{TRACE_ID}-{CALLERS_SPAN}-01"}


def _read(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


@contextmanager
def collecting():
    """Clear `is_answering` to make it hang."""
    collector = SimpleNamespace(spans=[], posts=[], is_answering=threading.Event())
    collector.is_answering.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.posts.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            collector.is_answering.wait()
            for source in ExportTraceServiceRequest.FromString(body).resource_spans:
                resource = _read(source.resource.attributes)
                collector.spans += [
                    SimpleNamespace(raw=span, attributes=_read(span.attributes), resource=resource)
                    for scope in source.scope_spans
                    for span in scope.spans
                ]
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        collector.url = f"http://127.0.0.1:{http.server_port}"
        try:
            yield collector
        finally:
            collector.is_answering.set()
            http.shutdown()
