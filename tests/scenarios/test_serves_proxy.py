"""An endpoint behind Serve's own proxy: from a user's configuration, and redeployed over that."""

import re

import pytest
from ray import serve

from branchwise_serve.app import application, deploy
from branchwise_serve.control.routes import first_routes
from branchwise_serve.ports import claimable_port
from branchwise_serve.settings import APP_NAME, ServeSettings
from calling import REQUEST, call, jevcompat, metric

pytestmark = pytest.mark.slow


def test_a_released_configuration_and_a_redeploy_keep_the_proxys_port(cluster, backbone, tmp_path, caplog):
    port, model = claimable_port(0), f"base:{backbone}"
    url = f"http://127.0.0.1:{port}"
    serve.start(proxy_location="EveryNode", http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(application({"models": [model], "max_replicas": 1}), name=APP_NAME)
        assert re.search(r"32/32.*13/13", jevcompat(url, tmp_path, has_keys=False), re.DOTALL)
        settings = ServeSettings(aliases={"new": "jev-latest"})
        assert deploy(first_routes([model]), port, settings)[0] == url
        assert "serve shutdown" in caplog.text
        assert call(url, REQUEST | {"model": "new"})[0] == 200
        assert metric(url, "requests_total") == 1
    finally:
        serve.shutdown()
