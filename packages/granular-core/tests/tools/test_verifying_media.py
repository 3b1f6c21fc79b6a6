"""Verifying decodes media, with granular-codecs."""

import numpy as np
import pytest

import granular
from granular import tools

pytest.importorskip("granular_codecs")
pytest.importorskip("simplejpeg")


def test_verify_decodes_media_and_copies_its_bytes(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    jpg = granular.encoders["jpg"](pixels)
    with granular.DatasetWriter(tmp_path / "d", {"frames": "jpg[]"}, None) as writer:
        writer.extend({"frames": [jpg, jpg[:700] if i == 7 else jpg]} for i in range(20))
    report = tools.verify(tmp_path / "d", copy_to=tmp_path / "copy")
    assert [(each.indices, each.key) for each in report.damage] == [(range(7, 8), "frames")]
    assert list(granular.open(tmp_path / "copy", None)) == [{"frames": [jpg, jpg]}] * 19
