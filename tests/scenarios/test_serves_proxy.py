"""An endpoint behind Serve's own proxy, from a configuration that names no port."""

import re

import pytest
from ray import serve

from branchwise import InputError
from branchwise_serve.app import application
from branchwise_serve.control.routes import first_routes
from branchwise_serve.ports import claimable_port
from branchwise_serve.ray.deploy import deploy
from branchwise_serve.settings import APP_NAME, ServeSettings
from calling import jevcompat

pytestmark = pytest.mark.slow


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
