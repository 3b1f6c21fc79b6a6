"""Discovery through real entry points, each time in a new process."""

import os
import subprocess
import sys
import textwrap

import pytest

HEAD = """\
from granular import Codec, decoders, encoders, hookimpl
from granular.codecs import find_decoder
"""


def plugin(name, hook="granular_codecs()", before=""):
    return (
        f"{before}\n@hookimpl\ndef {hook}:\n"
        f"    return [Codec({name!r}, encode=lambda v: v.encode(), decode=lambda r: r.decode())]\n"
    )


@pytest.fixture
def install(tmp_path):
    def install(name, source):
        (tmp_path / f"{name}_module.py").write_text(HEAD + source)
        info = tmp_path / f"{name}_dist-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-dist\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[granular]\n{name} = {name}_module\n")

    return install


@pytest.fixture
def run(tmp_path):
    def run(script):
        """Return the lines that a script prints, and its warnings."""
        path = os.pathsep.join([str(tmp_path), *sys.path])
        done = subprocess.run(
            [sys.executable, "-W", "always", "-c", HEAD + textwrap.dedent(script)],
            env={**os.environ, "PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        warnings = [line for line in done.stderr.splitlines() if "RuntimeWarning" in line]
        return done.stdout.splitlines(), warnings

    return run


def test_discovery_waits_for_first_use(install, run):
    install("good", plugin("word"))
    lines, warnings = run("""
        import pickle, sys, granular, granular.formats
        table = pickle.loads(pickle.dumps(decoders))
        print("good_module" in sys.modules)
        print(table["word"](encoders["word"]("hello")), find_decoder("word", table).installed)
        print({"PIL", "simplejpeg", "torch"} & set(sys.modules))
    """)
    assert (lines, warnings) == (["False", "hello True", "set()"], [])


BROKEN = {
    "missing": ("import no_such_module", "No module named 'no_such_module'"),
    "syntax": ("def", "SyntaxError"),
    "exits": ("raise SystemExit(3)", "SystemExit: 3"),
    "raises": ("@hookimpl\ndef granular_codecs(): raise OSError('no GPU')", "OSError: no GPU"),
    "misspelt": (plugin("a", "granular_codec()"), "unknown hook 'granular_codec'"),
    "arguments": (plugin("a", "granular_codecs(config)"), "PluginValidationError"),
    "unmarked": ("def granular_codecs(): return []", "marked with @granular.hookimpl"),
    "nothing": ("@hookimpl\ndef granular_codecs(): pass", "list of Codec, not None"),
    "bare": (plugin("a").replace("[", "").replace("]", ""), "list of Codec, not Codec("),
    "mixed": (plugin("a").replace(")]", "), 1]"), "must return a list of Codec"),
    "badname": (plugin("a[]"), "Cannot name a codec 'a[]'"),
}


def test_broken_plugins_are_named_and_spoil_nothing(install, run):
    install("good", plugin("word"))
    for name, (source, _) in BROKEN.items():
        install(name, source)
    lines, warnings = run("""
        print(decoders["word"](b"hello"), decoders["int"](b"a"), "a" in decoders)
        for table in (decoders, dict(decoders)):
            try:
                find_decoder("a", table)
            except KeyError as error:
                print(str(error).replace("\\n", " "))
    """)
    assert lines[0] == "hello 97 False"
    assert len(warnings) == len(BROKEN)
    for name, (_, fault) in BROKEN.items():
        title = f"the plugin '{name}' ({name}_module, from the package {name}-dist)"
        assert any(title in warning and fault in warning for warning in warnings), name
        assert title in lines[1] and title in lines[2]


def test_a_name_claimed_twice_goes_to_neither(install, run):
    install("one", plugin("word"))
    install("two", plugin("word"))
    install("three", plugin("other"))
    install("four", plugin("float"))
    lines, warnings = run("""
        print([name in dict(decoders) for name in ("word", "float", "other", "int")])
        for name in ("word", "float"):
            try:
                find_decoder(name, decoders)
            except KeyError as error:
                print(error)
        decoders["word"] = len
        print(find_decoder("word", decoders).decode(b"abc"))
    """)
    assert lines[0] == "[False, False, True, True]"
    assert "'word' is claimed by the plugin 'one'" in lines[1] and "two-dist" in lines[1]
    assert "'float' is claimed by granular-core and by the plugin 'four'" in lines[2]
    assert lines[3] == "3"
    assert len(warnings) == 2 and lines[2] in warnings[0] and lines[1] in warnings[1]


def test_the_same_codec_from_two_plugins_is_no_clash(install, run):
    codec = "Codec('word', encode=bytes, decode=len)"
    install("one", f"@hookimpl\ndef granular_codecs(): return [{codec}]")
    install("two", "from one_module import granular_codecs")
    assert run("print(decoders['word'](b'abc'))") == (["3"], [])


@pytest.mark.parametrize("first", ["", "import layered_module"])
def test_a_plugin_may_use_other_codecs_as_it_is_imported(install, run, first):
    install("layered", plugin("word", before="decode_array = decoders['array']"))
    assert run(f"{first}\nprint(decoders['word'](b'hello'))") == (["hello"], [])


def test_threads_that_arrive_together_get_the_same_codec(install, run):
    install("slow", plugin("word", before="import time; time.sleep(0.1)"))
    install("missing", "import no_such_module")
    lines, warnings = run("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        barrier = threading.Barrier(8)

        def find(_):
            barrier.wait()
            return find_decoder("word", decoders)

        with ThreadPoolExecutor(8) as pool:
            codecs = list(pool.map(find, range(8)))
        print(all(codec is find_decoder("word", decoders) for codec in codecs))
    """)
    assert (lines, len(warnings)) == (["True"], 1)
