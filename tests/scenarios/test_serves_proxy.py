"""An endpoint from a Serve configuration, on a cluster whose Serve has a proxy or has none."""

import re

import pytest
from ray import serve

from branchwise import InputError
from branchwise_serve.app import application
from branchwise_serve.control.routes import first_routes
from branchwise_serve.ports import claimable_port
from branchwise_serve.ray.deploy import deploy
from branchwise_serve.settings import APP_NAME, ServeSettings, serve_config
from calling import REQUEST, call, jevcompat

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_serve_yet(cluster):
    """An earlier test may have left one, which would ignore the options that these start it with."""
    serve.shutdown()


def test_a_released_configuration_is_served_and_a_deploy_does_not_share_its_port(cluster, backbone, tmp_path):
    port, model = claimable_port(0), f"base:{backbone}"
    url = f"http://127.0.0.1:{port}"
    serve.start(proxy_location="EveryNode", http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(application({"models": [model], "max_replicas": 1}), name=APP_NAME)
        assert re.search(r"32/32.*13/13", jevcompat(url, tmp_path, has_keys=False), re.DOTALL)
        with pytest.raises(InputError, match="Cannot listen"):
            deploy(first_routes([model]), port, ServeSettings())
    finally:
        serve.shutdown()


@pytest.mark.parametrize("has_proxy", [False, True])
def test_a_printed_configuration_answers_every_call_and_a_redeploy_keeps_its_port(
    cluster, backbone, has_proxy
):
    port, model = claimable_port(0), f"base:{backbone}"
    url = f"http://127.0.0.1:{port}"
    config = serve_config([model], port, ServeSettings(max_replicas=1))
    (printed,) = config["applications"]
    # A running Serve ignores the configuration's `proxy_location`, and its proxy shares the port.
    location = "EveryNode" if has_proxy else config["proxy_location"]
    serve.start(proxy_location=location, http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(application(printed["args"]), name=printed["name"], route_prefix=printed["route_prefix"])
        assert {call(url, REQUEST)[0] for _ in range(20)} == {200}
        if not has_proxy:
            assert deploy(first_routes([model]), port, ServeSettings(aliases={"new": "jev-latest"}))[0] == url
            assert call(url, REQUEST | {"model": "new"})[0] == 200
    finally:
        serve.shutdown()
