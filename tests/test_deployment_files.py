"""The files that start clusters, against Ray's and Serve's own schemas. No test launches them."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from branchwise import __version__
from branchwise_cli.main import branchwise
from branchwise_pipelines.doctor.checks import SUPPORTED
from branchwise_pipelines.recipe.load import load_recipe
from branchwise_serve.settings import ServeSettings

ROOT = Path(__file__).parents[1]
MANIFESTS = sorted(ROOT.glob("kuberay/*.yaml"))


def load(path):
    return yaml.safe_load((ROOT / path).read_text())


def test_cluster_yaml_meets_rays_schema_and_leaves_no_unsafe_default():
    validate_config(config := prepare_config(load("cluster.yaml")))  # with the defaults, as `ray up` does
    groups = config["available_node_types"]
    assert groups[config["head_node_type"]]["resources"] == {"CPU": 0}
    assert [name for name, own in groups.items() if "InstanceMarketOptions" in own["node_config"]] == [
        "training"
    ]
    assert all(own["node_config"]["SecurityGroupIds"] for own in groups.values())
    assert config["worker_setup_commands"] == config["head_setup_commands"] == []
    assert config["provider"]["use_internal_ips"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["docker"]["image"].endswith(f":{__version__}")


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_a_manifests_pods_have_probes_secrets_and_a_pinned_image(path):
    spec = load(path)["spec"]
    cluster = spec.get("rayClusterSpec") or spec["rayClusterConfig"]
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert cluster["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0", "num-gpus": "0"}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"].endswith(f":{__version__}")
        assert container.keys() >= {"readinessProbe", "livenessProbe", "envFrom"}
        assert "env" not in container
        resources = container["resources"]
        assert resources["requests"].pop("ephemeral-storage")
        assert resources["requests"] == resources["limits"]


def test_the_ray_services_configuration_is_what_its_command_prints_and_meets_serves_schema():
    (line,) = re.findall(r"# branchwise (serve .*)", (ROOT / "kuberay/rayservice.yaml").read_text())
    printed = CliRunner().invoke(branchwise, shlex.split(line), catch_exceptions=False).stdout
    assert printed == load("kuberay/rayservice.yaml")["spec"]["serveConfigV2"]
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(printed)).applications
    assert application.args.pop("models") == ["models:/tickets@champion"]
    assert ServeSettings.model_validate(application.args).has_keys


def test_a_printed_configuration_has_the_ingresses_open_the_port_and_no_proxy():
    printed = CliRunner().invoke(branchwise, ["serve", "models:/tickets/1", "--print-config"])
    config = ServeDeploySchema.model_validate(yaml.safe_load(printed.stdout))
    assert (config.proxy_location, config.applications[0].args["port"], printed.stderr) == (
        "Disabled",
        8000,
        "",
    )


def test_the_ray_jobs_command_and_recipe_are_valid():
    _, name, *arguments = shlex.split(load("kuberay/rayjob.yaml")["spec"]["entrypoint"])
    given = branchwise.commands[name].make_context(name, arguments).params
    assert given["name"]
    assert (
        load_recipe(ROOT / given["path"].relative_to("/opt/branchwise"), given["overrides"]).train.workers
        == 4
    )


def test_the_doctor_asks_for_the_releases_that_the_package_does():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {name + bounds for name, bounds in SUPPORTED.items()} <= {
        re.sub(r"\[.*]", "", own) for own in needed
    }
