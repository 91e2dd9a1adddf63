"""Keeping a replica's internal port off the machine's other interfaces."""

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica


def listen_on_node_address_only() -> None:
    """Call it from a deployment's constructor, which runs before Serve opens the port.

    Serve binds each replica's gRPC server to every interface and has no setting for it. Callers dial the
    node's own address, which for an embedded Ray is loopback.
    """
    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)
