import click
import pytest

from branchwise_cli.main import branchwise

BENCH = "bench http://127.0.0.1:9"


@pytest.mark.parametrize(
    "line",
    [
        f"{BENCH} --latency-ms",
        f"{BENCH} --percentile",
        f"{BENCH} --seconds",
        f"{BENCH} --max-rate",
        "models canary models:/boxes/2 --share",
    ],
)
def test_nan_is_refused_though_no_range_excludes_it(line):
    with pytest.raises(click.BadParameter, match="give a number"):
        branchwise([*line.split(), "nan"], standalone_mode=False)
