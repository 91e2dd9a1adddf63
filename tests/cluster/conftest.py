import json
import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tiny import save_backbone

COMMIT = "c0ffee" * 6 + "c0de"


@pytest.fixture(scope="module")
def stack():
    assert [name for name, own in psutil.net_if_stats().items() if own.isup] == ["lo"], (
        "Run `make cluster-test`."
    )
    with ExitStack() as own:
        yield own


@pytest.fixture(scope="module")
def services(stack, tmp_path_factory):
    import services

    stack.callback(services.start_store(tmp_path_factory.mktemp("store")).kill)
    stack.callback(services.start_postgres(tmp_path_factory.mktemp("postgres")).kill)
    services.postgres("createdb", "mlflow")
    stack.callback(services.start_tracking(tmp_path_factory.mktemp("tracking"), "mlflow", 5000).kill)
    services.add_accounts()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in services.account("trainer").items():
            patch.setenv(name, value)
        yield services


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    from machines import make_image

    return make_image(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def command(services, tmp_path_factory):
    """Runs `branchwise` as the submitter, outside the checkout. Only the submitter has the hub's files."""
    from machines import SECRETS

    folder = tmp_path_factory.mktemp("submitter")
    hub = folder / "hub" / "models--tiny--llama"
    save_backbone(hub / "snapshots" / COMMIT)
    (hub / "refs").mkdir()
    (hub / "refs" / "main").write_text(COMMIT)
    own = {"HF_HUB_CACHE": str(hub.parent), "HF_HUB_OFFLINE": "1", "RAY_AUTH_TOKEN": SECRETS["ray"]}

    def run(*arguments, status=0, cwd=folder, **variables):
        line = [sys.executable, "-m", "branchwise_cli", *map(str, arguments)]
        done = subprocess.run(
            line, env=os.environ | own | variables, cwd=cwd, capture_output=True, text=True, timeout=900
        )
        print("$", *line[3:], f"\n{done.stderr}{done.stdout[:2000]}")
        assert done.returncode == status
        assert "Traceback" not in done.stderr
        assert not [name for name, secret in SECRETS.items() if secret in done.stdout + done.stderr]
        done.result = json.loads(done.stdout) if done.stdout.startswith("{") else None
        return done

    assert run("snapshot", "tiny/llama", "--json").result["revision"] == COMMIT
    return run


@pytest.fixture(scope="module")
def nodes(stack, services, image, tmp_path_factory):
    """A head and two worker nodes."""
    from machines import Cluster

    cluster = Cluster(tmp_path_factory.mktemp("cluster"), image, services.account("trainer"), 1)
    stack.callback(cluster.kill)
    cluster.start_head()
    cluster.add_worker()
    cluster.add_worker()
    return cluster
