"""TLS on the endpoint's port and on its links, with real sockets. Only the slow test starts Ray."""

import asyncio
import socket
import ssl
from contextlib import contextmanager, suppress

import pytest
import trustme
import uvloop
import yaml
from anyio.from_thread import start_blocking_portal
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization
from starlette.responses import JSONResponse

from branchwise import BranchwiseError, InputError, Request
from branchwise.remote.address import Endpoint
from branchwise.remote.asking import ask, list_models
from branchwise_cli.main import branchwise
from branchwise_serve.client import http
from branchwise_serve.client.bench import Load, find_rate
from branchwise_serve.ingress.certificate import Certificate
from branchwise_serve.ingress.listener import Listener
from branchwise_serve.link import Link
from branchwise_serve.ports import claimable_port
from branchwise_serve.replica.link_server import LinkServer
from branchwise_serve.settings import ServeSettings
from calling import REQUEST, a_replica, call, endpoint, wait_for
from certificates import issue, put_ray_under_tls, trusting
from collecting import TRACE_ID, TRACEPARENT, collecting
from commands import branchwise as run_command

STATE = "a private state"


@contextmanager
def listening(files):
    async def echo(request):
        return JSONResponse({"scheme": request.url.scheme, "bytes": len(await request.body())})

    port = claimable_port(0)
    with start_blocking_portal(backend_options={"use_uvloop": True}) as portal:
        listener = portal.call(Listener, echo, "127.0.0.1", port, lambda: True, Certificate(*files))
        try:
            yield port
        finally:
            portal.call(asyncio.wait_for, listener.close(0), 20)


def read_certificate(port, context):
    with context.wrap_socket(
        socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1"
    ) as own:
        return own.getpeercert(binary_form=True)


def test_the_port_speaks_only_tls_and_an_idle_caller_does_not_hold_up_a_stop(tmp_path, monkeypatch):
    files = issue(tmp_path, trustme.CA())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with listening(files) as port:
        assert http.call(f"https://127.0.0.1:{port}", "a" * 2**21) == {"scheme": "https", "bytes": 2**21}
        with pytest.raises(BranchwiseError, match="gave no answer"):
            http.call(f"http://127.0.0.1:{port}")
        plain = socket.create_connection(("127.0.0.1", port))
        idle = trusting(tmp_path).wrap_socket(plain, server_hostname="127.0.0.1")
        idle.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert b"200 OK" in idle.recv(4096)
    with idle:
        assert idle.recv(4096) == b""


def test_a_renewed_certificate_is_taken_up_and_half_of_one_is_not(tmp_path, caplog):
    authority = trustme.CA()
    certificate, key = issue(tmp_path, authority)
    new_certificate, new_key = issue(tmp_path / "new", authority)
    old, new = (ssl.PEM_cert_to_DER_cert(path.read_text()) for path in (certificate, new_certificate))
    with listening((certificate, key)) as port:
        new_certificate.replace(certificate)
        wait_for(lambda: "keeps the certificate that it had" in caplog.text, 30)
        assert read_certificate(port, trusting(tmp_path)) == old
        new_key.replace(key)
        wait_for(lambda: read_certificate(port, trusting(tmp_path)) == new, 30)


def test_each_client_says_why_it_does_not_trust_an_endpoint(tmp_path, monkeypatch):
    advice = "cannot be verified: .* set SSL_CERT_FILE"
    with listening(issue(tmp_path, trustme.CA(), "localhost")) as port:
        url = f"https://127.0.0.1:{port}"
        for use in (
            lambda: http.call(url),
            lambda: list_models(Endpoint(url)),
            lambda: asyncio.run(find_rate(Load(url, None, [REQUEST], True), print, 1000, 95, 1, 1)),
        ):
            with pytest.raises(BranchwiseError, match=advice):
                use()
        (failure,) = ask(Endpoint(url), [Request(**REQUEST)])
        assert failure.kind == "untrusted" and "SSL_CERT_FILE" in failure.cause
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with pytest.raises(BranchwiseError, match="Call it by a name that its certificate has"):
            http.call(url)


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        ("missing", "key.pem", "Cannot read --tls-cert .*missing: No such file"),
        ("cert.pem", "other", "Cannot read --tls-key .*other: Is a directory"),
        ("key.pem", "cert.pem", "key.pem holds no certificate"),
        ("cert.pem", "cert.pem", "cert.pem holds no private key"),
        ("cert.pem", "other/key.pem", "is not the key of the certificate"),
        ("cert.pem", "rsa.pem", "is not the key of the certificate"),
        ("cert.pem", "locked.pem", "is encrypted"),
        ("cert.pem", None, "needs both"),
        ("cert.pem", "-----BEGIN PRIVATE KEY----- abc", "path, and not its content.$"),
    ],
)
def test_a_bad_pair_is_refused_before_a_model_is_looked_for(tmp_path, monkeypatch, certificate, key, words):
    _, own_key = issue(tmp_path, trustme.CA())
    issue(tmp_path / "other", trustme.CA())
    if key == "rsa.pem":
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(tmp_path / key)
    locked = serialization.load_pem_private_key(own_key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    (tmp_path / "locked.pem").write_bytes(locked)
    monkeypatch.chdir(tmp_path)
    flags = [f"--tls-cert={certificate}", *([f"--tls-key={key}"] if key else [])]
    with pytest.raises(InputError, match=words):
        branchwise(["serve", "nowhere", *flags], standalone_mode=False)


def test_a_configuration_has_paths_and_variables_and_no_secret(tmp_path, monkeypatch, caplog):
    certificate, key = issue(tmp_path, trustme.CA())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=hush")
    command = ["serve", "models:/a/1", "--print-config", f"--tls-cert={certificate}"]
    printed = CliRunner().invoke(branchwise, [*command, f"--tls-key={key}"])
    (application,) = yaml.safe_load(printed.stdout)["applications"]
    del application["args"]["models"]
    assert ServeSettings(**application["args"]) == ServeSettings(port=8000, tls_cert=certificate, tls_key=key)
    assert application["runtime_env"] == {"env_vars": {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}}
    assert "OTEL_EXPORTER_OTLP_HEADERS may hold a key" in printed.stderr + caplog.text
    with pytest.raises(InputError, match="Give absolute paths"):
        branchwise([*command, "--tls-key=key.pem"], standalone_mode=False)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://me:hush@127.0.0.1:1")
    with pytest.raises(InputError, match="OTEL_EXPORTER_OTLP_ENDPOINT: a URI with a password"):
        branchwise([*command, f"--tls-key={key}"], standalone_mode=False)


class Job(str):
    size = 1


def cross_a_link(before_dialling=lambda: None):
    """Returns a replica's reply, or None if there is no link, and all that a relay between the two saw."""
    seen = bytearray()

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                seen.extend(data)
                writer.write(data)
        writer.close()

    async def shout(job):
        return job.upper()

    async def run():
        server = LinkServer(shout, lambda: (0, 1), 8192)
        port = await server.listen("127.0.0.1")

        async def relay(reader, writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

        tap = await asyncio.start_server(relay, "127.0.0.1", 0)
        before_dialling()
        reply = None
        if link := await Link.dial("127.0.0.1", tap.sockets[0].getsockname()[1], server.secret):
            link.send((0, Job(STATE)))
            _, reply, _ = await anext(link.messages())
            link.close()
        await server.drain()
        tap.close()
        return reply, [text in seen for text in (STATE.encode(), STATE.upper().encode(), server.secret)]

    return uvloop.run(run())


def test_a_link_is_encrypted_when_rays_traffic_is(tmp_path, monkeypatch):
    assert cross_a_link() == (STATE.upper(), [True] * 3)
    put_ray_under_tls(monkeypatch, tmp_path)
    assert cross_a_link() == (STATE.upper(), [False] * 3)


def test_a_link_takes_the_certificates_that_ray_makes(tmp_path, monkeypatch):
    """They are self-signed, and list an address as a DNS name."""
    from ray._common import tls_utils

    put_ray_under_tls(monkeypatch, tmp_path)
    monkeypatch.setattr(tls_utils, "node_ip_address_from_perspective", lambda: "127.0.0.1")
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    certificate, key = tls_utils.generate_self_signed_tls_certs()
    for name, text in {"ca.pem": certificate, "cert.pem": certificate, "key.pem": key}.items():
        (tmp_path / name).write_text(text)
    assert cross_a_link() == (STATE.upper(), [False] * 3)


@pytest.mark.parametrize("fault", ["the ingress's issuer", "the replica's issuer", "the replica's address"])
def test_each_end_of_a_link_verifies_the_other(tmp_path, monkeypatch, fault):
    address = "127.0.0.2" if fault == "the replica's address" else "127.0.0.1"
    put_ray_under_tls(monkeypatch, tmp_path, name=address)
    certificate, key = issue(tmp_path / "other", trustme.CA())
    variables = {
        "the ingress's issuer": {"SERVER_CERT": certificate, "SERVER_KEY": key},
        "the replica's issuer": {"CA_CERT": tmp_path / "other" / "ca.pem"},
    }

    def change_the_ingress():
        for name, path in variables.get(fault, {}).items():
            monkeypatch.setenv(f"RAY_TLS_{name}", str(path))

    assert cross_a_link(change_the_ingress) == (None, [False] * 3)


@pytest.mark.slow
def test_two_ingresses_serve_tls_and_trace_on_a_ray_under_tls(backbone, tmp_path, monkeypatch):
    put_ray_under_tls(monkeypatch, tmp_path / "ray")
    certificate, key = issue(tmp_path, trustme.CA())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr("urllib.request._opener", None)
    flags = ("--tls-cert", certificate, "--tls-key", key, "--min-ingresses", 2, "--log", tmp_path / "log")
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=hush")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")  # so that only the stop sends them
        with endpoint(tmp_path, f"base:{backbone}", *flags) as (url, command):
            replies = [call(url, REQUEST, headers=TRACEPARENT) for _ in range(30)]
            assert {status for status, _, _ in replies} == {200}
            assert len({headers["x-branchwise-ingress"] for _, _, headers in replies}) == 2
            run_command("bench", url, "--seconds", 0.1, "--max-rate", 20, "--latency-ms", 20_000)

            # Each replica port that an ingress has dialled, as its link is, wants Ray's certificate.
            dialled = {
                each.raddr.port for each in a_replica(command, "ingress").net_connections() if each.raddr
            }
            ports = dialled & {each.laddr.port for each in a_replica(command, "model-0").net_connections()}
            assert ports
            rays = trusting(tmp_path / "ray")
            rays.maximum_version = ssl.TLSVersion.TLSv1_2  # whose handshake has the server's verdict
            rays.set_alpn_protocols(["h2"])
            for port in ports:
                with pytest.raises(OSError):
                    read_certificate(port, rays)
            rays.load_cert_chain(tmp_path / "ray" / "cert.pem", tmp_path / "ray" / "key.pem")
            assert all(read_certificate(port, rays) for port in ports)
    assert sum(span.raw.trace_id.hex() == TRACE_ID for span in collector.spans) == 30
    assert {(span.resource["service.name"], span.attributes["url.scheme"]) for span in collector.spans} == {
        ("branchwise", "https")
    }
    assert {(post.path, post.headers["authorization"]) for post in collector.posts} == {
        ("/v1/traces", "hush")
    }
    assert key.read_text().splitlines()[1] not in (tmp_path / "log").read_text()
