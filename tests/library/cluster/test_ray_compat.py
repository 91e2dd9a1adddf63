"""Each use of Ray's internals has the effect that it is there for."""

import ast
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil
import pytest
import ray

from branchwise.cluster import ray_compat
from branchwise.errors import BranchwiseError
from pages import ROOT

AFTER_A_SESSION = """
import ray
from branchwise.cluster import ray_compat
ray_compat.disable_auto_init()
ray.init = None  # so that nothing can start, whatever the patch did
try:
    ray.put(1)
except ray.exceptions.RaySystemError:
    print("refused")
"""


def test_a_patch_of_a_name_that_has_gone_is_an_error():
    with pytest.raises(BranchwiseError, match=r"has no gone\.name"):
        ray_compat._patch(ModuleType("gone"), "name", 1)


def test_a_call_outside_a_session_starts_no_ray():
    done = subprocess.run(
        [sys.executable, "-c", AFTER_A_SESSION], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "refused\n", done.stderr


def test_the_embedded_node_is_on_loopback_and_is_the_head(cluster):
    (node,) = ray.nodes()
    assert node["NodeManagerAddress"] == "127.0.0.1"
    assert ray_compat.ON_THE_HEAD.keys() <= node["Resources"].keys()
    assert ray_compat.embedded_processes_are_alive()


def test_a_replicas_port_is_opened_on_the_nodes_address_only(cluster, monkeypatch):
    from ray._common import tls_utils
    from ray.serve._private import replica

    opened = []
    monkeypatch.setattr(tls_utils, "add_port_to_grpc_server", lambda server, address: opened.append(address))
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    ray_compat.listen_on_node_address_only()
    replica.add_port_to_grpc_server(None, "[::]:0")
    assert opened == ["127.0.0.1:0"]
    assert "add_port_to_grpc_server(" in Path(replica.__file__).read_text()


def test_values_are_kept_apart_by_namespace(cluster, monkeypatch):
    store = ray_compat.RayStore("one")
    store.put("key", "value")
    assert store.read("key") == "value"
    assert ray_compat.RayStore("another").read("key") is None
    assert (store.keys("k"), store.keys("x")) == (["key"], [])
    monkeypatch.setattr(store, "keys", lambda prefix: ["key", "gone"])
    assert store.read_all("") == {"key": "value"}
    store.remove("key")
    assert store.read("key") is None


def test_the_machines_size_is_read():
    assert 1 <= ray_compat.machine_cores() <= os.cpu_count()
    assert 2**30 < ray_compat.machine_memory() <= psutil.virtual_memory().total


def test_no_other_module_imports_rays_internals():
    users = set()
    for path in ROOT.glob("*/branchwise*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
                ):
                    if name.startswith("ray.") and ("._" in name or ".experimental" in name):
                        users.add(path.name)
    assert users == {"ray_compat.py"}


def test_the_process_that_would_ask_cloud_metadata_addresses_is_not_started(cluster):
    commands = []
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            commands.append(" ".join(process.cmdline()))
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    root = Path(ray.__file__).parent
    askers = [
        path.name for path in root.rglob("*.py") if b".get_cluster_config_to_report(" in path.read_bytes()
    ]
    assert askers == ["usage_stats_head.py"]
