import pytest

from branchwise.artifacts.ref import AliasRef, BaseRef, FolderRef, ModelName, VersionRef, parse_ref
from branchwise.errors import InputError


@pytest.mark.parametrize(
    ("text", "ref"),
    [
        ("models:/tickets/12", VersionRef("tickets", 12)),
        ("models:/tickets.v2@my-alias", AliasRef("tickets.v2", "my-alias")),
        ("base:org/model@main", BaseRef("org/model@main")),
        ("s3://bucket/models:/a@b", FolderRef("s3://bucket/models:/a@b")),
    ],
)
def test_a_name_is_parsed_and_spelled_as_it_was_given(text, ref):
    assert parse_ref(text) == ref
    assert str(ref) == text


@pytest.mark.parametrize(
    "text", ["models:tickets/1", "models:/tickets", "models:/tickets/latest", "models:/@a"]
)
def test_a_registered_name_needs_a_version_or_an_alias(text):
    with pytest.raises(InputError, match="names no version"):
        parse_ref(text)


def test_a_whole_model_may_be_written_with_or_without_its_scheme():
    assert ModelName.parse("tickets@staging") == ModelName.parse("models:/tickets@staging")
    assert ModelName.parse("models:/tickets/3") == ModelName("tickets", None, has_version=True)
