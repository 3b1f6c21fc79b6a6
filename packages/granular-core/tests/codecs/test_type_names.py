import pytest

from granular.codecs import TypeName


@pytest.mark.parametrize(
    ("text", "base", "suffixes", "item", "optional"),
    [
        ("int", "int", (), "int", False),
        ("jpg[][]", "jpg", ("[]", "[]"), "jpg", False),
        ("float?[]", "float", ("?", "[]"), "float?", False),
        ("utf8[]?+zstd", "utf8", ("[]", "?", "+zstd"), "utf8[]?+zstd", True),
        ("utf8+zstd?", "utf8", ("+zstd", "?"), "utf8+zstd?", True),
        ("array(M8[],3)[]", "array", ("[]",), "array(M8[],3)", False),
        ("what?ever", "what?ever", (), "what?ever", False),
    ],
)
def test_the_parts_of_a_name(text, base, suffixes, item, optional):
    name = TypeName(text)
    assert (name, name.base, name.suffixes, name.item) == (text, base, suffixes, item)
    assert (name.is_sequence, name.is_optional) == (item != text, optional)


def test_a_name_gives_related_ones():
    name = TypeName("jpg+zstd?[]")
    assert name.with_base("bytes") == "bytes+zstd?[]"
    assert name.without("?", "+zstd") == "jpg[]"
    assert (name.media, name.with_base("bytes").media) == ("image", None)
