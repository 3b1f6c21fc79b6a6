import functools
import json

import pytest

from granular.codecs import Codec, encoders, find_encoder
from granular.codecs.lookup import with_options


def dump(value, indent=None, *, end=""):
    return (json.dumps(value, indent=indent) + end).encode()


@pytest.mark.parametrize("function", [dump, functools.partial(dump, indent=9)])
def test_a_callers_function_takes_its_keywords(function):
    codec = find_encoder("json", {"json": function}, {"indent": 1, "end": "!"})
    assert codec.encode([0]) == b"[\n 0\n]!" and not codec.installed
    for name in ("indnet", "value"):
        with pytest.raises(ValueError, match=f"no option '{name}'. Its options are: end, indent"):
            find_encoder("json", {"json": function}, {name: 1})


def test_a_function_that_takes_any_keyword_gets_them_all():
    table = {"any": lambda value, **options: repr(options).encode()}
    assert find_encoder("any", table, {"a": 1}).encode(0) == b"{'a': 1}"


def test_a_function_without_a_signature_has_no_options():
    with pytest.raises(ValueError, match="It has no options"):
        find_encoder("raw", {"raw": bytes}, {"a": 1})


def test_arguments_that_the_decoder_would_not_follow_are_no_options():
    with pytest.raises(ValueError, match="'int' has no option 'endian'"):
        find_encoder("int", encoders, {"endian": "big"})


def test_a_codec_declares_and_checks_its_options():
    def check(indent=0):
        if indent < 0:
            raise ValueError("negative")

    codec = Codec("json", encode=dump, decode=json.loads, check_options=check)
    assert with_options(codec, {"indent": 0}).encode([1]) == b"[\n1\n]"
    with pytest.raises(ValueError, match="negative"):
        with_options(codec, {"indent": -1})
    with pytest.raises(ValueError, match=r"Its options are: indent\."):
        with_options(codec, {"end": "!"})


def test_options_are_a_dict():
    assert find_encoder("int", encoders, {}) is find_encoder("int", encoders)
    with pytest.raises(TypeError, match="must be a dict"):
        find_encoder("int", encoders, 90)
