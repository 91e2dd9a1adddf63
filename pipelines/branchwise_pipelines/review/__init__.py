"""Choosing the rows that are most worth a person's look, and writing them as a sheet."""

from branchwise.contract.results import ModelResult

SUFFIXES = (".csv", ".xlsx")


class ReviewResult(ModelResult):
    """What `review` reports: where the sheet is, and why its rows are in it."""

    out: str | None
    """The sheet, unless no row needs a look."""
    unlabelled: int
    """The number of different states that lack a real label, and that no earlier sheet answered."""
    labelled: int
    """The number of different states that have real labels, or that an earlier sheet answered."""
    teach: int
    """The rows that would teach the model most."""
    random: int
    """The rows that were drawn at random, to calibrate and test on."""
    check: int
    """The labelled rows whose label looks wrong, the likeliest first."""
