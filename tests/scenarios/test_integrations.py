"""The code of docs/integrations.md, run on the tutorial's model: real clients, MLflow, cron and CI."""

import csv
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME
from packaging.requirements import Requirement

from branchwise.loading.resolve import fetch_model
from calling import call, endpoint, free_port, metric, wait_for
from commands import shell
from pages import ROOT, blocks

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/integrations.md"
BIN = Path(sys.executable).parent
CLIENTS = ROOT / ".venv/clients"
SERVE, INSTALL, QUIET, REGISTRY, MLFLOW_SERVE, CURL, POLICY, JUDGE, PROMOTE = blocks(PAGE, "sh")
*EXAMPLES, (PYFUNC, PYFUNC_SHOWN) = zip(blocks(PAGE, "python"), blocks(PAGE, "text"), strict=True)
PREDICTED, VERDICT, RETRAINED = map(json.loads, blocks(PAGE, "json"))
NAMES = ("LangChain", "pydantic-ai", "DSPy")

# A client may swallow an error, so one that looks beyond loopback ends before anything is sent.
ON_LOOPBACK = """
import os, sys
def check(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        print("It called", host, file=sys.stderr, flush=True)
        os._exit(3)
sys.addaudithook(check)
"""


def run(script, **variables):
    command = ["bash", "-e", "-c", script]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def run_python(python, exports, code, **variables):
    Path("example.py").write_text(ON_LOOPBACK + code)
    return run(f"{exports}{python} example.py", PYTHONPATH="", **variables)


def gate(step, version):
    done = run(step, MODEL=f"models:/tickets/{version}")
    return done.returncode, json.loads(Path("verdict.json").read_text() or "null")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The tutorial's model, made the champion by the page's CI steps."""
    folder = tmp_path_factory.mktemp("integrations")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("BRANCHWISE_HOME", str(folder / "home"))
        patch.setenv("PATH", str(BIN), prepend=os.pathsep)
        shutil.copy(ROOT / "docs/tickets.csv", folder)
        trained = shell("branchwise init tickets.csv > t.yaml; branchwise run t.yaml baseline=null --json")
        assert json.loads(trained)["model"] == VERDICT["model"]
        shell(POLICY)
        status, verdict = gate(JUDGE, 1)
        assert status == 0 and VERDICT.items() <= verdict.items()
        status, verdict = gate(PROMOTE, 1)
        assert status == 0 and verdict["promoted"]
        yield folder


@pytest.fixture(scope="module")
def url(project):
    with endpoint(project, *shlex.split(SERVE)[2:]) as (url, _):
        yield url


@pytest.fixture(scope="module")
def clients():
    subprocess.run(["make", "--silent", ".venv/clients/installed"], cwd=ROOT, check=True)
    installed = shell(f"{CLIENTS}/bin/pip freeze").split()
    assert set(INSTALL.split()[2:]) <= set(installed)
    return CLIENTS / "bin/python"


@pytest.mark.parametrize("name", NAMES)
def test_a_client_gets_the_answers_shown_and_the_error_named(clients, url, project, name):
    code, shown = EXAMPLES[NAMES.index(name)]
    code = code.replace("http://127.0.0.1:8000", url)
    variables = {"DSPY_CACHEDIR": str(project / "dspy"), "LANGSMITH_TRACING_V2": "false"}
    variables["PYDANTIC_AI_NO_BANNER"] = "1"
    done = run_python(clients, QUIET, code, **variables)
    assert (done.returncode, done.stdout) == (0, shown), done.stderr
    # The client would hide them.
    assert metric(url, "guard_warnings_total") == metric(url, "question_warnings_total") == 0

    done = run_python(clients, QUIET, code.replace('tickets"', 'ticket"'), **variables)
    error, place = re.search(rf"\| {name} \| `(\w+)` \| (.*) \|", PAGE.read_text()).groups()
    last = done.stderr.strip().splitlines()[-1]
    assert done.returncode == 1 and f".{error}: " in last, done.stderr
    assert ("Did you mean 'tickets'?" in last) == (place == "In its text")


def link_installed(requirement, site_packages, seen):
    """Borrows a package and what it requires, since installing torch again would take minutes."""
    distribution = metadata.distribution(requirement.name)
    if (key := (distribution.name, frozenset(requirement.extras))) in seen:
        return
    seen.add(key)
    for top in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
        with suppress(FileExistsError):
            (site_packages / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *requirement.extras)):
            link_installed(needed, site_packages, seen)


@pytest.fixture(scope="module")
def restored(project):
    """An environment with only what the version's requirements name."""
    folder = fetch_model("models:/tickets/1").checkpoint.folder
    venv.create(project / "restored", symlinks=True)
    (site_packages,) = project.glob("restored/lib/*/site-packages")
    seen = set()
    for line in (folder / "requirements.txt").read_text().splitlines()[:-1]:
        link_installed(Requirement(line), site_packages, seen)
    python = project / "restored/bin/python"
    shell(
        f"cd {folder}; PYTHONPATH= pip --python {python} install --no-index --no-compile -r requirements.txt"
    )
    assert not (site_packages / "ray").exists() and (site_packages / "branchwise/pyfunc.py").is_file()
    return python


def test_mlflow_loads_the_model_in_its_own_environment(restored):
    done = run_python(restored, REGISTRY, PYFUNC, HF_HUB_OFFLINE="1")
    assert (done.returncode, done.stdout) == (0, PYFUNC_SHOWN), done.stderr
    assert "mismatch" not in done.stderr


def test_mlflows_server_takes_rows_texts_and_csv(project):
    port = str(free_port())

    def is_up():
        assert server.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/ping"):
            return True

    command = ["bash", "-c", REGISTRY + MLFLOW_SERVE.replace("5001", port)]
    with subprocess.Popen(command, start_new_session=True) as server:
        try:
            wait_for(is_up)
            curl = CURL.replace("5001", port)
            (row,) = json.loads(shell(curl))["predictions"]
            assert PREDICTED["predictions"][0].items() <= row.items()
            text = "My parcel has not arrived."
            (response,) = json.loads(shell(curl.replace(f'{{"message": "{text}"}}', f'"{text}"')))[
                "predictions"
            ]
            assert response["answers"]["urgency"]["score"] == pytest.approx(row["urgency"])
            table = f"curl -s 127.0.0.1:{port}/invocations -H 'Content-Type: text/csv' -d 'message\n{text}'"
            assert json.loads(shell(table))["predictions"][0]["urgency"] == pytest.approx(row["urgency"])
            assert "'inputs' key" in shell(curl.replace('"inputs"', '"dataframe_records"'))
        finally:
            os.killpg(server.pid, signal.SIGTERM)


def send_outcomes(url, greeting, is_true):
    """Asks about new tickets as DSPy and pydantic-ai would, and reports each one's team."""
    with Path("tickets.csv").open() as file:
        rows = list(csv.DictReader(file))
    teams = [row["team"] for row in rows]
    instructions = {"field": "team", "question": "What is the team?"}
    team = {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(sorted(set(teams)))}
    wrapper = {"instructions": "Triage.", "input_fields": "1. `message` (str):"}
    states = [wrapper | {"inputs": {"message": f"{greeting} {row['message']}"}} for row in rows]
    results = call(url, {"states": states, "questions": {"team": team}}, "/v1/systemone/batch")[1]["results"]
    if not is_true:
        random.Random(0).shuffle(teams)
    outcomes = [
        {"request_id": result["x_request_id"], "question": "team", "label": label}
        for result, label in zip(results, teams, strict=True)
    ]
    assert call(url, {"outcomes": outcomes}, "/v1/outcomes")[1]["stored"] == len(rows)


def run_cron(project):
    """Runs the crontab's command as cron would, and returns its mail and its result."""
    (crontab,) = blocks(PAGE, "crontab")
    setting, line = crontab.replace("/srv/branchwise", str(project / "home")).splitlines()
    command = line.split(maxsplit=5)[5].replace("/opt/venv/bin", str(BIN))
    assert "%" not in command  # which cron reads as a line break
    env = {"HOME": str(project), "PATH": "/usr/bin:/bin", "HF_HOME": HF_HOME, "HF_HUB_OFFLINE": "1"}
    env |= dict([setting.split("=")])
    (project / "retrain.json").unlink(missing_ok=True)
    mail = subprocess.check_output(command, shell=True, env=env, stderr=subprocess.STDOUT, text=True)
    result = (project / "retrain.json").read_text()
    assert result, (project / "retrain.log").read_text()
    return mail, json.loads(result)


def test_cron_promotes_a_good_successor_and_it_and_ci_refuse_a_bad_one(url, project):
    send_outcomes(url, "Hello again.", is_true=True)
    mail, result = run_cron(project)
    assert mail == "" and RETRAINED.items() <= result.items(), result
    before, after = (fetch_model(f"models:/tickets/{number}") for number in (1, 2))
    assert after.questions.by_id.keys() == before.questions.by_id.keys()
    assert after.manifest.spec.key_order == []

    send_outcomes(url, "It is me once more.", is_true=False)
    mail, result = run_cron(project)
    assert result["outcome"] == "refused" and result["message"] in mail

    status, verdict = gate(JUDGE, 3)
    assert (status, verdict["passed"]) == (1, False)
    assert gate(JUDGE, 99) == (2, None)
    assert fetch_model("models:/tickets@champion").uri == "models:/tickets/2"
