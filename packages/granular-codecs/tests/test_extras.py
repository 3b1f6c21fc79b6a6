import subprocess
import sys

import numpy as np
import pytest

import granular


def test_finding_the_codecs_imports_none_of_their_libraries():
    script = (
        "import sys, granular; granular.decoders['mp4']; "
        "print(sys.modules.keys() & {'PIL', 'av', 'imageio', 'soundfile', 'zarr', 'zstandard'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("name", "module", "value"),
    [
        ("mp4", "av", np.zeros((1, 2, 2, 3), "u1")),
        ("flac", "soundfile", {"samples": np.zeros(2, "i2"), "rate": 8000}),
        ("zarr", "zstandard", np.zeros(2)),
    ],
)
def test_a_missing_library_is_named_on_opening(name, module, value, tmp_path, monkeypatch):
    with granular.DatasetWriter(tmp_path / "old", {"a": name}) as writer:
        writer.append({"a": value})
    record = granular.encoders[name](value)
    monkeypatch.setitem(sys.modules, module, None)
    for action in (
        lambda: granular.DatasetWriter(tmp_path / "new", {"a": f"{name}[]"}),
        lambda: granular.DatasetReader(tmp_path / "old"),
        lambda: granular.encoders[name](value),
        lambda: granular.decoders[name](record),
    ):
        with pytest.raises(ImportError, match=f"pip install .*{module}"):
            action()
    with granular.DatasetReader(tmp_path / "old", granular.decoders | {name: bytes}) as reader:
        assert reader[0] == {"a": record}
