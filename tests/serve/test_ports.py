from pathlib import Path

from branchwise_serve.ports import claimable_port


def test_a_free_port_is_none_that_a_connection_could_take_meanwhile():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    assert not any(first <= claimable_port(0) <= last for _ in range(50))
