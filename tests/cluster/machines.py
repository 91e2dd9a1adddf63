"""Machines on loopback. Each has its own address, /tmp and processes, and none can see the checkout."""

import json
import os
import secrets
import socket
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path

import psutil

from calling import wait_for

ROOT = Path(__file__).parents[2]
SECRETS = {name: secrets.token_hex(16) for name in ("ray", "store", "postgres", "admin", "trainer", "reader")}
# By its class, since its name needs a file of defaults that Ray's wheel lacks.
FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
FAKE_HEAD_ID = "f" * 51 + "00000"


def make_image(folder):
    """This environment, less Branchwise."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "branchwise" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    (folder / "bin" / "ninja").symlink_to(Path(sys.executable).with_name("ninja"))
    return folder


class Machine:
    """One process, with all that it starts. Killing it is like pulling the plug."""

    def __init__(self, folder, command, env, options=()):
        folder.mkdir(exist_ok=True)
        self.folder, self.log = folder, folder / "console.log"
        sandbox = ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*sandbox, *map(str, [*options, *command])], env=env, cwd=folder, stdout=log, stderr=log
            )

    def wait_until(self, condition):
        wait_for(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.log.read_text()
        return self

    def listening(self, port):
        def answers():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        return self.wait_until(answers)

    def runs(self, title):
        found = False
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found |= title in " ".join(child.cmdline())
        return found

    def kill(self):
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            self.process.wait()
            psutil.wait_procs(children, timeout=30)


class Cluster:
    def __init__(self, folder, image, variables, number):
        self.folder, self.image, self.number, self.nodes = folder, image, number, []
        self.address, self.port = f"http://127.0.0.1:{8265 + number}", 8000 + number
        self.gcs = f"127.0.{number}.1:{6379 + number}"
        self.env = variables | {
            "PATH": "/tmp/image/bin:/usr/bin:/bin",
            "HOME": "/tmp/home",
            "HF_HUB_OFFLINE": "1",
            "BRANCHWISE_LOGICAL_GPUS": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": SECRETS["ray"],
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            # Soon, as on a real cluster, a finished job's package is kept only for what still uses it.
            "RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": "30",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def _start(self, *arguments, launcher=None, env=()):
        count = len(self.nodes) + 1
        folder, first_port = self.folder / f"node-{count}", 10_000 * self.number + 1000 * count
        (folder / "home").mkdir(parents=True)
        # Without this file, a head asks which cloud it is on.
        (folder / "home" / "ray_bootstrap_config.yaml").write_text(json.dumps(launcher or {}))
        own = ["--bind", folder, "/tmp", "--tmpfs", "/dev/shm", "--ro-bind", self.image, "/tmp/image"]
        own += ["--tmpfs", ROOT, "--ro-bind", sys.prefix, sys.prefix, "--chdir", "/tmp"]
        command = ["python", "-m", "ray.scripts.scripts", "start", "--block", *arguments]
        command += [f"--node-ip-address=127.0.{self.number}.{count}", "--object-store-memory=200000000"]
        command += [f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 998}"]
        command += [f"--dashboard-agent-listen-port={first_port + 999}"]
        sandbox_path = {"PATH": f"{self.env['PATH']}:{os.environ['PATH']}"}
        options = [*own, "--setenv", "PATH", self.env["PATH"]]
        self.nodes.append(node := Machine(folder, command, self.env | dict(env) | sandbox_path, options))
        return node.wait_until(lambda: "Ray runtime started" in node.log.read_text())

    def start_head(self, launcher=None):
        """With a launcher's configuration, Ray's fake provider adds and removes nodes."""
        arguments = [
            "--head",
            "--num-cpus=0",
            f"--port={6379 + self.number}",
            f"--dashboard-port={8265 + self.number}",
        ]
        if not launcher:
            return self._start(*arguments)
        provider = {
            "type": "external",
            "module": FAKE_PROVIDER,
            "gcs_address": self.gcs,
            "head_node_id": FAKE_HEAD_ID,
        }
        provider |= {
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        }
        env = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), FAKE_HEAD_ID)
        env |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        arguments.append("--autoscaling-config=/tmp/home/ray_bootstrap_config.yaml")
        return self._start(*arguments, launcher=launcher | {"provider": provider}, env=env)

    def add_worker(self):
        return self._start(f"--address={self.gcs}", "--num-cpus=2", "--num-gpus=1")

    @property
    def workers(self):
        return [node for node in self.nodes[1:] if node.process.poll() is None]

    def kill(self):
        for node in self.nodes:
            node.kill()
