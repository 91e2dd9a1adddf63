import pytest

from branchwise.contract.redaction import Redactor

PATTERNS = {"EMAIL": r"\w+@\w+\.\w+", "CODE": r"\b[A-Z]{5}\b", "SIGNED": r"From .*"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a@b.c", "[EMAIL]"),
        ("ABCDE a@b.c EMAIL", "[CODE] [EMAIL] [CODE]"),
        ("Hello. From a@b.c, 1 High St", "Hello. [SIGNED]"),
    ],
)
def test_a_later_pattern_spares_an_earlier_marker_unless_it_covers_more(text, expected):
    assert Redactor(PATTERNS).text(text) == expected
