"""Moving an alias on the record, without the gate's work."""

from branchwise.registry.aliases import Aliases, Move
from branchwise.registry.versions import Registry


def point(uri, alias="champion"):
    version = (registry := Registry()).resolve(uri)
    aliases = Aliases(registry, version.name)
    aliases.move(
        Move(
            action="force",
            alias=alias,
            version=version.version,
            previous=aliases.holders.get(alias),
            reason="a test",
        )
    )
