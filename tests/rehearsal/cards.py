"""The cards and machines that the rehearsal holds Branchwise against, by their makers' figures."""

from typing import NamedTuple

GIB = 2**30


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_memory: int
    """The most bytes that one kernel may use."""
    memory: float
    """The bytes that CUDA offers on the smallest model of the name."""


CARDS = {
    "A10G": Card((8, 6), 101_376, 22.0 * GIB),
    "L4": Card((8, 9), 101_376, 22.0 * GIB),
    "L40S": Card((8, 9), 101_376, 44.39 * GIB),
    "A100": Card((8, 0), 166_912, 39.4 * GIB),
    "H100": Card((9, 0), 232_448, 79.1 * GIB),
    "RTX 50": Card((12, 0), 101_376, 7.5 * GIB),
}


class Machine(NamedTuple):
    card: str
    gpus: int
    memory: float


INSTANCES = {
    "g6e.4xlarge": Machine("L40S", 1, 128 * GIB),
    "g6e.12xlarge": Machine("L40S", 4, 384 * GIB),
}
