import copy
import dataclasses
import pickle

import pytest

from granular.codecs import Codec, decoders, encoders, find_decoder, find_encoder

CORE = ["bytes", "utf8", "int", "i64", "u64", "float", "bool", "msgpack", "array", "tree"]


@pytest.fixture
def table():
    """The installed decoders, in a table that a test may change."""
    return copy.deepcopy(decoders)


@pytest.mark.parametrize("name", CORE)
def test_core_codecs_are_installed_and_pickle(name):
    codec = find_decoder(name, decoders)
    assert codec is find_encoder(name, encoders)
    assert (codec.name, codec.encode, codec.decode) == (name, encoders[name], decoders[name])
    assert codec.installed
    assert pickle.loads(pickle.dumps(codec)) == codec


@pytest.mark.parametrize(
    "extend",
    [
        lambda table: {**table, "x": len},
        lambda table: dict(table, x=len),
        lambda table: table.copy() | {"x": len},
        lambda table: copy.copy(table) | {"x": len},
        lambda table: table | {"x": len},
        lambda table: {"x": len, "int": len} | table,
    ],
)
def test_copies_keep_the_fast_path(extend):
    extended = pickle.loads(pickle.dumps(extend(decoders)))
    assert set(extended) == {*decoders, "x"} and "x" not in decoders
    assert find_decoder("int", extended) is find_decoder("int", decoders)
    assert find_decoder("x", extended).decode is len


def test_a_table_changes_as_a_dict_does_and_pickles_its_changes(table):
    model = dict(table)
    for mapping in (table, model):
        mapping["x"] = len
        mapping["int"] = list
        mapping.update(y=max)
        mapping |= {"z": min}
        mapping.setdefault("utf8", sum)
        del mapping["tree"], mapping["y"], mapping["bool"]
        mapping["bool"] = any
        assert mapping.pop("missing", None) is mapping.get("tree") is None
        with pytest.raises(KeyError):
            del mapping["tree"]
    assert table == model == pickle.loads(pickle.dumps(table))
    assert len(table) == len(model)
    with pytest.raises(KeyError, match=r"'tree' was deleted from granular\.decoders"):
        table["tree"]


def test_an_installed_function_is_recognised_under_another_name():
    assert find_decoder("tokens", {"tokens": decoders["array"]}).name == "array"
    assert find_encoder("int", {"int": encoders["u64"]}).name == "u64"


def test_the_callers_function_replaces_the_fast_path(table):
    table["int"] = len
    codec = find_decoder("int", table)
    assert (codec.decode, codec.decode_many, codec.installed) == (len, None, False)
    with pytest.raises(TypeError, match="wraps one function"):
        codec.encode(1)
    codec = find_encoder("Any name (even this)", {"Any name (even this)": bytes})
    assert (codec.encode, codec.installed) == (bytes, False)


@pytest.mark.parametrize("kind", [KeyError, ValueError])
def test_an_unknown_type_lists_what_is_installed(kind):
    with pytest.raises(kind, match=r"^No codec .* 'nope'\. Installed: array, .*Install a plugin"):
        find_encoder("nope", encoders)


def test_a_type_missing_from_the_callers_table_lists_that_table():
    with pytest.raises(KeyError, match=r"no 'int'\. They have: a, b\..*granular\.decoders \|"):
        find_decoder("int", {"b": len, "a": len})
    with pytest.raises(TypeError, match="decoder for the type 'a' must be callable"):
        find_decoder("a", {"a": "len"})


@pytest.mark.parametrize("name", ["", "Ip", "ip[]", "ip(4)", "4ip", "ip\n", None])
def test_a_codec_needs_a_name_that_a_spec_can_hold(name):
    with pytest.raises(ValueError, match="Cannot name a codec"):
        Codec(name, encode=bytes, decode=bytes)


def test_a_codec_is_frozen_and_needs_functions():
    codec = Codec("raw", encode=bytes, decode=bytes)
    for field in ("name", "installed"):
        with pytest.raises(AttributeError):
            setattr(codec, field, "other")
    for change in ({"encode": None}, {"decode": 1}, {"decode_many": True}):
        with pytest.raises(TypeError, match="must be callable"):
            dataclasses.replace(codec, **change)
