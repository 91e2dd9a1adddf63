import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from tiny import ENCODERS, save_backbone, save_encoder, sentence_files

# The files that take minutes. One that started last would run on alone, with a core idle.
LONGEST_FIRST = (
    "test_resume.py",
    "test_learning.py",
    "test_encoders.py",
    "test_retrain.py",
    "test_embedded.py",
    "test_score.py",
    "test_old_home.py",
    "test_workers.py",
    "test_endpoint.py",
    "test_commands.py",
    "test_teaching.py",
    "test_optimize.py",
    "test_foreign.py",
    "test_flex.py",
    "test_stages.py",
)


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """No test touches the user's own registry or cluster."""
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "MLFLOW_TRACKING_URI", "BRANCHWISE_STORAGE"):
        os.environ.pop(name, None)
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    folder = tmp_path_factory.mktemp("home")
    os.environ.update(
        BRANCHWISE_HOME=str(folder), MLFLOW_DISABLE_TELEMETRY="true", RAY_USAGE_STATS_ENABLED="0"
    )
    # The S3 client must neither use the user's keys nor look for a cloud's.
    os.environ.update(
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    # Or each new home would compile int8's kernels again.
    os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(sys.prefix) / "compiled"))
    os.environ["HF_DATASETS_CACHE"] = str(folder / "hub-datasets")
    return folder


@pytest.fixture(scope="session", autouse=True)
def same_examples_in_any_order():
    """Hypothesis also draws constants from our modules, and earlier tests decide which are imported."""
    with pytest.MonkeyPatch.context() as patch:
        if providers := sys.modules.get("hypothesis.internal.conjecture.providers"):
            patch.setattr(providers, "is_local_module_file", lambda path: False)
        yield


@pytest.fixture(scope="session")
def backbone_of(tmp_path_factory):
    made = {}

    def backbone(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            if family in ENCODERS:
                made[family] = save_encoder(folder, family, sentence_files())
            else:
                made[family] = save_backbone(folder, family)
        return made[family]

    return backbone


@pytest.fixture(scope="session")
def backbone(backbone_of):
    return backbone_of("llama")


@pytest.fixture(scope="session")
def cluster(home):
    """One embedded Ray for every test that needs one."""
    from branchwise.cluster import session

    with session.connected():
        yield


@pytest.fixture(scope="session")
def mlflow(home):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{home / 'mlflow.db'}")


@pytest.fixture(scope="session")
def toy_run(cluster, backbone, tmp_path_factory):
    """A whole run, on two DeepSpeed workers, of a task that a tiny backbone can learn.

    Tests share its version, and some put it through the gate. `version` is as the run left it.
    """
    from branchwise.registry.versions import Registry
    from branchwise_pipelines.recipe.load import load_recipe
    from branchwise_pipelines.run import run_recipe
    from toy_task import write_toy_recipe

    result = run_recipe(load_recipe(write_toy_recipe(tmp_path_factory.mktemp("toy"), backbone))).dump()
    return SimpleNamespace(result=result, version=Registry().resolve(result["model"]))


@pytest.fixture(scope="session")
def trained(toy_run):
    return toy_run.result


@pytest.fixture(scope="session")
def store(home):
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    yield f"scheme=http&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(store):
    """An empty one, in an S3-compatible store."""
    from branchwise.storage.location import Location, open_filesystem

    name = f"bucket-{uuid.uuid4().hex[:8]}"
    open_filesystem(f"s3://{name}?{store}&allow_bucket_creation=true")[0].create_dir(name)
    return Location(f"s3://{name}?{store}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """On loopback, with an empty cache, for this process and for those that it starts."""
    from huggingface_hub import constants

    from hub import running_hub

    with running_hub() as server:
        cache = str(tmp_path / "hub-cache")
        variables = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": cache}
        settings |= {"HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(tmp_path / "no-token")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server


@pytest.fixture
def server(tmp_path):
    """A real MLflow tracking server."""
    from branchwise_serve.ports import claimable_port

    port = claimable_port(0)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True)
    try:
        for _ in range(300):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                assert process.poll() is None
                time.sleep(1)
        yield SimpleNamespace(uri=f"http://127.0.0.1:{port}", group=process.pid)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def shelf(request, tmp_path, backbone):
    from shelf import Shelf

    return Shelf(re.sub(r"\W", "", request.node.name)[-60:], tmp_path, backbone)
