import subprocess
import sys
from html.parser import HTMLParser

import granular
import granular.tools

MARKUP = "<img src=x onerror=alert(1)></td><script>alert('$&amp;$')</script>"


def test_the_notebook_table_is_small_and_keeps_text_as_text(tmp_path, write):
    spec = {"a&lt;": "utf8", "b": "msgpack[]", "c": MARKUP, "d": "int?", "e": "utf8"}
    row = {"a&lt;": MARKUP, "b": [{MARKUP: 2**63}] * 99, "c": b"", "d": None, "e": "e" * 9999}
    write(tmp_path / "data", spec, [row] * 50, encoders=granular.encoders | {MARKUP: bytes})
    page = granular.open(tmp_path / "data", None)._repr_html_()
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    assert not {"img", "script"} & set(tags) and tags.count("tr") == 6 and len(page) < 20_000
    assert texts.count(MARKUP) == 6 and texts.count("missing") == 5 and "a&lt;" in texts
    assert any(text.startswith(" No codec") and MARKUP[:12] in text for text in texts)
    assert f'"{MARKUP}": {2**63}' in texts and "5 of 50 datapoints" in texts[-1]


def test_the_table_needs_no_import_but_granular(tmp_path, write):
    path = write(tmp_path / "data", {"x": "utf8"}, [{"x": "shown"}])
    script = (
        "import sys, granular; assert 'shown' in granular.open(sys.argv[1])._repr_html_()\n"
        "assert not {'granular.viewer', 'http.server'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=60)


def test_keys_have_the_order_of_the_source_and_a_blank_text_is_marked(tmp_path, write):
    attrs = {"column_order": ["zebra", "ant"]}
    spec, row = {"ant": "utf8", "zebra": "utf8"}, {"ant": "", "zebra": " "}
    text = granular.open(write(tmp_path / "d", spec, [row], attrs=attrs))._repr_html_()
    assert text.index("zebra") < text.index("ant<") < text.index("blank") < text.index("empty")
