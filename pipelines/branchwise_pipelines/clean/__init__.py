"""Freeing the disk of what no version and no unfinished run needs."""

from branchwise.contract.results import Result


class StoredItem(Result):
    """A folder that `clean` frees, or keeps."""

    location: str
    """Where it is."""
    bytes: int
    """The room that removing it gives. A file that is shared with something that stays counts as none."""
    reason: str
    """Why it can go, or why it stays."""


class Cleaning(Result):
    """What `clean` found, and whether it freed that."""

    unneeded: list[StoredItem]
    """What no version and no unfinished run needs."""
    unfinished: list[StoredItem]
    """The runs that have no version. Each stays, with all that it needs, until `--abandon` names it."""
    bytes: int
    """The room that `unneeded` takes."""
    freed: bool
    """Whether it was removed."""
