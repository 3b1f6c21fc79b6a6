"""Coverage-guided fuzzing of everything that parses stored bytes: `python run.py fuzz`.

An input is a number that picks a target, then the bytes for it. A target is one file of a small
dataset, or a codec. Any error but our own, a hang or a large allocation ends the run.
"""

import contextlib
import resource
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["bagfile", "granular"]):
    import bagfile
    import granular
    from granular.codecs import find_decoder, find_encoder
    from granular.datasets.format.key_codecs import find_old_decoder

VALUES = {
    "int": -300,
    "utf8": "text",
    "bool": True,
    "array": np.arange(6, dtype="<f4").reshape(2, 3),
    "msgpack": {"a": [1, None, b"b"]},
    "tree": {"a": [np.arange(2)], "b": 0.5},
    "array+zstd": np.zeros(99),
}
OUR_ERRORS = granular.CorruptBagError, granular.LimitError


def decode_target(codec, sample):
    def run(data):
        try:
            value = codec.decode(data)
        except ValueError:
            value = None
        for batch in [data, data], [sample, data]:
            many = None
            with contextlib.suppress(ValueError):
                many = codec.decode_many and codec.decode_many(bagfile.Records.of(batch))
            if many is not None:
                assert value is not None, "decode_many accepted what decode refuses"
                assert np.asarray(many[1]).tobytes() == np.asarray(value).tobytes()

    return run, sample


def file_target(folder, path):
    sound = path.read_bytes()
    checked = path.suffix != ".json" and any(folder.rglob("*.sum"))
    expected = list(granular.open(folder))
    # A spec can also name a file that is missing, or a type that is not installed.
    errors = (ValueError, FileNotFoundError) if path.suffix == ".json" else OUR_ERRORS

    def run(data):
        path.write_bytes(data)
        try:
            for strict in True, False:
                with contextlib.suppress(errors), granular.open(folder, strict=strict) as reader:
                    count = min(len(reader), len(expected))
                    for index in range(count):
                        with contextlib.suppress(OUR_ERRORS):
                            found = reader[index]
                            assert found == expected[index] or not (checked and strict)
                    reader.take(range(count), ragged=[*reader.spec])
        finally:
            path.write_bytes(sound)

    return run, sound


def make_targets(root):
    targets = []
    for name, value in VALUES.items():
        sample = find_encoder(name, granular.encoders).encode(value)
        targets.append(decode_target(find_decoder(name, granular.decoders), sample))
    old_array = find_old_decoder("x", "array", granular.decoders)
    targets.append(decode_target(old_array, b"\x07\0\0\0\x92\xa3|u1\x91\x02ab"))
    for checksums in True, False:
        for kind in "int", "int[]":
            folder = root / f"{kind}-{checksums}"
            with granular.ShardedDatasetWriter(
                folder, {"a": kind, "b": "utf8"}, shardlen=3, checksums=checksums
            ) as writer:
                writer.extend(
                    {"a": n if kind == "int" else [n] * n, "b": "b" * n} for n in range(5)
                )
            targets += [file_target(folder, path) for path in sorted(folder.glob("000000/*"))]
    return targets


def main():
    warnings.simplefilter("ignore")
    granular.limits.decoded_bytes = 1 << 26
    root = Path(tempfile.gettempdir(), "granular-fuzz")
    shutil.rmtree(root, ignore_errors=True)
    targets = make_targets(root)
    (root / "corpus").mkdir()
    for number, (_, sample) in enumerate(targets):
        (root / "corpus" / str(number)).write_bytes(bytes([number]) + sample)

    def one_input(data):
        if data:
            targets[data[0] % len(targets)][0](data[1:])

    # This cap makes a large allocation fail even if its pages are never touched.
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    limits = ["-rss_limit_mb=1024", "-timeout=10", f"-artifact_prefix={root}/"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], str(root / "corpus")], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
