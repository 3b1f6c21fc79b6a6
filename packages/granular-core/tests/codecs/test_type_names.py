import pytest

from granular.codecs import TypeName


@pytest.mark.parametrize(
    ("text", "base", "item"),
    [
        ("int", "int", "int"),
        ("jpg[][]", "jpg", "jpg"),
        ("float?[]", "float", "float?"),
        ("utf8[]?+zstd", "utf8", "utf8[]?+zstd"),
        ("array(M8[],3)[]", "array", "array(M8[],3)"),
        ("what?ever", "what?ever", "what?ever"),
    ],
)
def test_the_parts_of_a_name(text, base, item):
    name = TypeName(text)
    assert (name, name.base, name.item, name.is_sequence) == (text, base, item, item != text)


def test_a_name_gives_related_ones():
    name = TypeName("jpg+zstd?[]")
    assert name.with_base("bytes") == "bytes+zstd?[]"
    assert name.without("?", "+zstd") == "jpg[]"
    assert (name.media, name.with_base("bytes").media) == ("image", None)
