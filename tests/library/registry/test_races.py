"""Processes that change one alias at the same instant."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from aliases import point
from branchwise import BranchwiseError
from branchwise.lifecycle.promote import promote, promote_once
from branchwise.lifecycle.results.versions import Verdict
from branchwise.registry.aliases import Aliases

# It reads the aliases, and makes its change on the next line of input.
RACER = """
import sys
from branchwise import BranchwiseError
from branchwise.registry.aliases import Aliases, Canary
from branchwise.registry.versions import Registry

for change in sys.stdin:
    aliases = Aliases(Registry(), sys.argv[1])
    holder = aliases.holders.get("champion")
    print("ready", flush=True)
    sys.stdin.readline()
    try:
        eval(change)
        print("won", flush=True)
    except BranchwiseError as error:
        print(error, flush=True)
"""
PROMOTE = "aliases.promote('champion', {}, holder, None)"
ROLL_BACK = "aliases.roll_back('champion', None)"
CANARY = "aliases.set_canary('champion', Canary(version={}, share=0.1, is_shadow=False))"


def test_of_two_changes_at_once_one_wins_and_the_other_is_told(shelf):
    for _ in range(3):
        shelf.add()
    command = [sys.executable, "-c", RACER, shelf.name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        racers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(2)]

        def race(*changes):
            for lines in (changes, ("go", "go")):
                for racer, line in zip(racers, lines, strict=True):
                    print(line, file=racer.stdin, flush=True)
                replies = [racer.stdout.readline().strip() for racer in racers]
            assert replies.count("won") == 1
            assert any("meanwhile, so this change is refused" in reply for reply in replies)
            return replies.index("won"), Aliases(shelf.registry, shelf.name)

        others = [1, 2]
        for count in range(1, 6):
            winner, aliases = race(*map(PROMOTE.format, others))
            assert aliases.holders == {"champion": others[winner]}
            assert len(aliases.history()) == count
            others = sorted({1, 2, 3} - {others[winner]})
        winner, aliases = race(*map(CANARY.format, others))
        assert aliases.canary("champion").version == others[winner]
        _, aliases = race(ROLL_BACK, ROLL_BACK)
        assert aliases.holders == {"champion": aliases.history()[3].version}
        assert (len(aliases.history()), aliases.canary("champion")) == (6, None)


def test_a_verdict_against_an_earlier_champion_moves_nothing(shelf):
    first, second, third = (shelf.add() for _ in range(3))
    point(first)
    before = Aliases(shelf.registry, shelf.name)
    point(second)
    verdict = Verdict(model=third, champion=first, passed=True, rules=[], notes=[])
    with pytest.raises(BranchwiseError, match=f"(?s)moved to version 2 meanwhile.*{third} is registered"):
        promote_once(shelf.registry, shelf.registry.resolve(third), verdict, "champion", "It passed.")
    with pytest.raises(BranchwiseError, match="moved to version 2 meanwhile"):
        promote(shelf.registry.resolve(first), verdict, "champion", previous=1)
    with pytest.raises(BranchwiseError, match="moved to version 2 meanwhile"):
        before.set_canary("champion", None)
    assert shelf.champion() == second
