"""A platform engineer's path, in order, on machines that share nothing but the store and the registry."""

import json
import os
import shutil
import subprocess
import threading
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow.parquet
import pytest
import yaml
from machines import ROOT, SECRETS, Cluster
from ray.autoscaler._private.util import prepare_config

from aliases import point
from branchwise import BranchwiseError
from branchwise.loading.resolve import fetch_model
from branchwise.registry.versions import Registry
from branchwise.storage.location import Location, storage
from calling import REQUEST, answered_by, call, sdk_traffic, status, wait_for
from every_stage import assert_same_weights, curve
from pinning import assert_pinned_json
from tiny import numbers
from toy_task import write_toy_recipe

pytestmark = pytest.mark.cluster
SETTINGS = ("train.zero=2", "train.checkpoint_every=5", "sources.0.function=rows.py:same")


@pytest.fixture(scope="module")
def submit(command, nodes, tmp_path_factory):
    def submit(*arguments, **options):
        """The recipe's folder is gone once the job is in."""
        folder = write_toy_recipe(tmp_path_factory.mktemp("recipe"), "tiny/llama").parent
        (folder / "rows.py").write_text("def same(row):\n    return row\n")
        done = command("submit", *arguments, "--address", nodes.address, cwd=folder, **options)
        shutil.rmtree(folder)
        return done

    return submit


@pytest.fixture(scope="module")
def first(submit, command, nodes):
    submit("recipe.yaml", *SETTINGS, "--name", "whole", "--detach")
    done = command("jobs", "logs", "whole", "--follow", "--address", nodes.address, "--json")
    return done.result | {"log": done.stderr}


@pytest.fixture(scope="module")
def second(first, submit, command, nodes):
    """The same run, stopped and submitted again, and then without one of its nodes."""

    def saved_step():
        if (name := storage() / "names" / "broken").is_file():
            progress = storage() / "runs" / name.read_bytes().decode() / "progress.json"
            return json.loads(progress.read_bytes())["steps_run"]
        return 0

    submit("recipe.yaml", *SETTINGS, "--name", "broken", "--detach")
    assert "still going" in submit("recipe.yaml", *SETTINGS, "--name", "broken", status=2).stderr
    wait_for(saved_step)
    assert (
        command("jobs", "stop", "broken", "--address", nodes.address, "--json").result["status"] == "stopped"
    )
    stopped_at = saved_step()
    with ThreadPoolExecutor() as background:
        job = background.submit(submit, "recipe.yaml", *SETTINGS, "--name", "broken", "--json")
        wait_for(lambda: job.done() or saved_step() > stopped_at)
        nodes.workers[0].kill()
        nodes.add_worker()
    return job.result().result | {"log": job.result().stderr, "stopped_at": stopped_at}


def get_url(cluster):
    return f"http://127.0.0.1:{cluster.port}"


@pytest.fixture(scope="module")
def url(first, submit, command, nodes):
    assert submit("promote", first["model"], "--json").result["promoted"]
    options = ["--port", nodes.port, "--min-replicas", 2, "--address", nodes.address, "--json"]
    assert command("serve", "models:/boxes@champion", *options).result["url"] == get_url(nodes)
    return get_url(nodes)


def test_a_wrong_token_fails_at_once(submit):
    assert "RAY_AUTH_TOKEN" in submit("recipe.yaml", status=2, RAY_AUTH_TOKEN="wrong").stderr


def test_a_missing_bucket_fails_before_any_work(submit):
    Location("s3://branchwise/data/boxes.csv").write_bytes(b"text,colour,size,round\n")
    for data in ([], ["data_root=s3://branchwise/data"]):  # on the submitter, and on the cluster
        errors = submit("recipe.yaml", *data, "--storage", "s3://nowhere/main", status=1).stderr
        assert "s3://nowhere/main" in errors
        assert "bucket exists" in errors
        assert "MLflow run" not in errors


def test_an_impossible_gpu_count_fails_before_any_work(submit):
    errors = submit("recipe.yaml", "train.workers=3", status=2).stderr
    assert "never be scheduled: it asks for 3 x 2 CPU and 1 GPU, and the cluster has room for 2" in errors
    assert "Ingesting" not in errors


def test_the_doctor_examines_every_node_and_names_each_mend(command, nodes, tmp_path):
    recipe = write_toy_recipe(tmp_path, "tiny/llama")
    found = command("doctor", recipe, "train.workers=3", "--address", nodes.address, "--json", status=1)
    failed = {
        (own["node"], own["check"]): own["detail"] for own in found.result["findings"] if not own["passed"]
    }
    assert failed.keys() == {("cluster", "resources"), ("127.0.1.2", "gpus"), ("127.0.1.3", "gpus")}
    assert "Install the NVIDIA driver" in failed["127.0.1.2", "gpus"]
    assert len(found.result["findings"]) == 3 + 3 * 6 + 2  # the head has no phases to try


def test_the_doctors_smoke_run_passes_and_leaves_nothing(command, nodes):
    found = command("doctor", "--smoke", "--logical-gpus", "--address", nodes.address, "--json").result
    assert [own["check"] for own in found["findings"] if own["node"] == "smoke"] == [
        "train",
        "parity",
        "serve",
    ]
    assert not Registry().versions()
    assert not [own for own in storage()._files() if "smoke" in own or own.startswith("runs/")]


def test_a_submitted_recipe_trains_on_both_nodes_and_registers_a_version(first, command, nodes):
    assert (first["model"], first["accuracy"] > 0.9) == ("models:/boxes/1", True)
    assert {"127.0.1.2", "127.0.1.3"} <= set(first["log"].replace(",", " ").replace(".\n", " ").split())
    assert all(
        first[name].startswith("s3://branchwise/main/") for name in ("dataset", "checkpoint", "report")
    )
    setup = json.loads((storage() / "runs" / first["run_id"] / "setup.json").read_bytes())
    assert (setup["workers"], setup["recipe"]["train"]["zero"]) == (2, 2)
    backbone = fetch_model(first["checkpoint"]).manifest.spec.backbone
    assert (backbone.name, backbone.revision[:6]) == ("tiny/llama", "c0ffee")

    def copies(node):
        return len(
            {own.resolve() for own in node.folder.glob("home/.branchwise/downloads/*/model.safetensors")}
        )

    smoke = len(Registry().client.search_experiments(view_type=2))  # its backbone, if the doctor has run
    assert [copies(node) for node in nodes.nodes] == [0, 1 + smoke, 1 + smoke]
    (job,) = [
        own
        for own in command("jobs", "list", "--address", nodes.address, "--json").result["jobs"]
        if own["name"] == "whole"
    ]
    assert (job["status"], job["run_url"]) == ("succeeded", f"http://127.0.0.1:5000/#/runs/{first['run_id']}")
    assert_pinned_json("job", job)


def test_a_stopped_job_and_a_killed_node_end_at_the_same_weights_as_one_run_and_one_version(first, second):
    assert 0 < second["stopped_at"] < 130
    assert second["log"].count("a worker was lost") == 1
    assert_same_weights(
        fetch_model(second["model"]).checkpoint.folder, fetch_model(first["model"]).checkpoint.folder
    )
    mlflow = Registry().client
    runs = mlflow.search_runs([mlflow.get_experiment_by_name("boxes").experiment_id])
    assert {run.info.run_id: run.info.status for run in runs} == dict.fromkeys(
        (first["run_id"], second["run_id"]), "FINISHED"
    )
    assert [version.run_id for version in Registry().versions()] == [first["run_id"], second["run_id"]]
    assert curve(mlflow, second, "train.loss") == curve(mlflow, first, "train.loss")


def test_scoring_and_evaluation_are_submitted_too(first, submit):
    assert "Give a URI" in submit("score", first["model"], "boxes.csv", "--out", "scores", status=2).stderr
    out = "s3://branchwise/scores"
    scored = submit(
        "score",
        first["model"],
        "boxes.csv",
        "function=rows.py:same",
        "--out",
        out,
        "--rows-per-file",
        100,
        "--json",
    )
    assert (scored.result["rows"], scored.result["failed"]) == (400, 0)
    assert sorted(pyarrow.parquet.read_table(out)["source_line"].to_pylist()) == list(range(2, 402))
    result = submit(
        "evaluate", first["checkpoint"], first["dataset"], "--letter-questions", 5, "--json"
    ).result
    assert result["nll"] == pytest.approx(first["nll"], abs=1e-4)
    assert result["letter_questions"] == 5


def replicas(url):
    return status(url)["models"][0]["replicas"]


def test_it_is_served_on_both_nodes_and_no_call_fails_when_one_is_killed(url, nodes):
    assert [node.runs("branchwise:model-0") for node in (nodes.nodes[0], *nodes.workers)] == [
        False,
        True,
        True,
    ]
    with sdk_traffic(url, "boxes", retries=True, threads=4) as replies:
        answered_by(replies, "boxes/1")
        nodes.workers[0].kill()
        wait_for(lambda: replicas(url) == 1)
        answered_by(replies, "boxes/1")
        nodes.add_worker()
        wait_for(lambda: replicas(url) == 2)
        answered_by(replies, "boxes/1")


def test_ingresses_on_two_nodes_share_the_calls_and_losing_one_node_loses_none(url, command, nodes):
    options = ["--min-replicas", 2, "--spread-ingresses", "--min-ingresses", 3, "--max-ingresses", 3]
    command("serve", "models:/boxes@champion", "--port", nodes.port, *options, "--address", nodes.address)
    doomed = next(node for node in nodes.workers if node.runs("branchwise:ingress"))
    assert sum(node.runs("branchwise:ingress") for node in (nodes.nodes[0], *nodes.workers)) >= 2
    before = {call(url, REQUEST)[2]["x-branchwise-ingress"] for _ in range(60)}
    assert len(before) == 3
    with sdk_traffic(url, "boxes", retries=True, threads=8) as replies:
        answered_by(replies, "boxes/1")
        doomed.kill()
        answered_by(replies, "boxes/1")
        wait_for(lambda: {"ingress", "replica"} == {lost["role"] for lost in status(url)["lost_processes"]})
        nodes.add_worker()
        wait_for(lambda: replicas(url) == 2 and status(url)["ingresses"] == 3)
        answered_by(replies, "boxes/1")
    wait_for(lambda: len({call(url, REQUEST)[2]["x-branchwise-ingress"] for _ in range(60)} - before) >= 1)


def test_a_job_whose_gpus_stay_taken_says_so_and_ends(url, submit):
    errors = submit("recipe.yaml", "name=impatient", "train.wait_minutes=0.1", status=1).stderr
    assert "did not start 2 workers in 0.1 minutes" in errors


def test_a_second_version_rolls_out_and_back_under_load(second, url, command):
    with sdk_traffic(url, "boxes", retries=False, threads=4) as replies:
        command("models", "promote", second["model"])
        answered_by(replies, "boxes/2")
        command("models", "rollback", "boxes")
        answered_by(replies, "boxes/1")


def test_the_tracking_server_needs_credentials_and_a_reader_changes_nothing(
    first, services, command, monkeypatch
):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen("http://127.0.0.1:5000/api/2.0/mlflow/registered-models/search")
    assert "_PASSWORD" in command("models", "list", status=1, MLFLOW_TRACKING_PASSWORD="wrong").stderr
    for name, value in services.account("reader").items():
        monkeypatch.setenv(name, value)
    assert Registry().resolve(first["model"]).run_id == first["run_id"]
    with pytest.raises(BranchwiseError, match="Permission denied"):
        point(first["model"])


def dashboard(cluster, path, document=None):
    headers = {"Authorization": f"Bearer {SECRETS['ray']}", "Content-Type": "application/json"}
    body = document and json.dumps(document).encode()
    request = urllib.request.Request(cluster.address + path, body, headers, method="PUT" if body else "GET")
    with urllib.request.urlopen(request) as response:
        return json.loads(response.read() or "null")


@pytest.fixture(scope="module")
def last_answer(url, nodes):
    answer = call(url, REQUEST)[1]
    nodes.kill()
    return answer


@pytest.fixture(scope="module")
def restored(last_answer, stack, services, image, command, tmp_path_factory):
    """An autoscaling cluster that may only read, serving a restored registry from a printed configuration."""
    dump = services.postgres("pg_dump", "--format=custom", "mlflow").stdout
    services.postgres("createdb", "restored")
    services.postgres("pg_restore", "--dbname=restored", input=dump)
    stack.callback(services.start_tracking(tmp_path_factory.mktemp("restored"), "restored", 5001).kill)

    # A Serve configuration needs the package in the image.
    for package in ROOT.glob("*/branchwise*/__init__.py"):
        shutil.copytree(package.parent, next(image.glob("lib/*/site-packages")) / package.parent.name)
    cluster = Cluster(tmp_path_factory.mktemp("autoscaling"), image, services.account("reader", 5001), 2)
    stack.callback(cluster.kill)
    group = {"node_config": {}, "min_workers": 0, "max_workers": 2}
    memory = {"CPU": 2, "GPU": 1, "object_store_memory": 10**8}
    launcher = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    launcher |= {"docker": {}, "idle_timeout_minutes": 0.2, "head_node_type": "ray.head.default"}
    launcher["available_node_types"] = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        **{role: group | {"resources": memory | {role: 1}} for role in ("training", "serving")},
    }
    cluster.start_head(launcher)
    scaling = ["--max-replicas", 2, "--target-tokens", 1000, "--upscale-seconds", 1, "--downscale-seconds", 8]
    queue = ["--queue-tokens", 10**5, "--queue-seconds", 60]
    config = command(
        "serve", "models:/boxes@champion", "--port", cluster.port, *scaling, *queue, "--print-config"
    )
    dashboard(cluster, "/api/serve/applications/", yaml.safe_load(config.stdout))

    def is_running():
        application = dashboard(cluster, "/api/serve/applications/")["applications"]["branchwise"]
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        return application["status"] == "RUNNING"

    wait_for(is_running)
    return cluster


def test_a_restored_registry_serves_the_same_answers(restored, last_answer, services, command):
    answer = call(get_url(restored), REQUEST)[1]
    assert answer["model"] == last_answer["model"]
    for name, earlier in last_answer["answers"].items():
        # One came from a warm cache, which rounds otherwise. Relative, since most of them are tiny.
        assert numbers(answer["answers"][name]) == pytest.approx(numbers(earlier), rel=1e-3, abs=0)
        assert answer["answers"][name].get("x_action") == earlier.get("x_action")
    before, after = (
        command("models", "history", "boxes", **services.account("reader", port)) for port in (5000, 5001)
    )
    assert before.stdout == after.stdout


def test_load_adds_a_node_and_idleness_removes_it(restored):
    cluster, stop, used = restored, threading.Event(), set()

    def groups():
        listed = dashboard(cluster, "/api/v0/nodes")["data"]["result"]["result"]
        alive = [node["resources_total"] for node in listed if node["state"] == "ALIVE"]
        return [role for own in alive for role in ("training", "serving") if role in own]

    def load():
        while not stop.is_set():
            code, _, headers = call(
                get_url(cluster), REQUEST | {"state": f"{uuid.uuid4()} {'red box ' * 700}"}
            )
            assert code == 200
            used.add(headers["x-branchwise-replica"])

    assert groups() == ["serving"]
    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(load) for _ in range(4)]
        try:
            wait_for(lambda: len(used) == 2, 400)
            assert groups() == ["serving"] * 2
        finally:
            stop.set()
    assert [sender.result() for sender in senders] == [None] * 4
    wait_for(lambda: groups() == ["serving"])
    assert call(get_url(cluster), REQUEST)[0] == 200


def test_no_secret_is_in_a_log_the_store_or_the_registry(first, nodes, services):
    logs = [path for path in nodes.folder.rglob("*") if path.is_file()]
    contents = {"registry": services.postgres("pg_dump", "mlflow").stdout}
    for path in logs:
        with suppress(FileNotFoundError):
            contents[path] = path.read_bytes()
    for bucket in map(Location, ("s3://branchwise", "s3://mlflow")):
        contents |= {bucket / name: (bucket / name).read_bytes() for name in bucket._files()}
    assert any(path.name.startswith("job-driver-whole") for path in logs)
    assert not [
        (where, name)
        for where, own in contents.items()
        for name, secret in SECRETS.items()
        if secret.encode() in own
    ]


def test_compose_accepts_the_compose_file_and_insists_on_its_secrets():
    line = ["docker-compose", "--file", ROOT / "mlflow" / "compose.yaml", "config", "--quiet"]
    needed = ["PGPASSWORD", "MLFLOW_ARTIFACTS_DESTINATION", "MLFLOW_FLASK_SERVER_SECRET_KEY"]
    needed += [f"MLFLOW_{name}_PASSWORD" for name in ("AUTH_ADMIN", "TRAINER", "READER")]
    subprocess.run(line, env=os.environ | dict.fromkeys(needed, "x"), check=True)
    assert subprocess.run(line, capture_output=True).returncode
