"""Certificates from an authority that only the test trusts."""

import ssl

import trustme


def issue(folder, authority, *names):
    """Returns the paths of a new certificate and its key. The authority's own is `ca.pem` beside them."""
    folder.mkdir(exist_ok=True)
    leaf = authority.issue_cert(*names or ["127.0.0.1"])
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    leaf.private_key_pem.write_to_path(folder / "key.pem")
    return folder / "cert.pem", folder / "key.pem"


def trusting(folder):
    return ssl.create_default_context(cafile=folder / "ca.pem")


def put_ray_under_tls(monkeypatch, folder, authority=None, name="127.0.0.1"):
    certificate, key = issue(folder, authority or trustme.CA(), name, "localhost")
    files = {"SERVER_CERT": certificate, "SERVER_KEY": key, "CA_CERT": folder / "ca.pem"}
    monkeypatch.setenv("RAY_USE_TLS", "True")
    for variable, path in files.items():
        monkeypatch.setenv(f"RAY_TLS_{variable}", str(path))
