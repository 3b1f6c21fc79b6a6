"""The worked examples, with few steps and no fallback."""

import asyncio
import gzip
import json
import random
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import granular
import matchbox

TRANSLATE, CLASSIFY, STOP_EPISODES, EPISODES, TREES, PREPARE = range(6)


@pytest.fixture
def example(root, commands, monkeypatch, capsys, tmp_path_factory):
    """Run one of the manual's commands, by its number, with more arguments."""

    def run(number, *arguments):
        _, script, *documented = commands("docs/examples.md")[number]
        monkeypatch.setattr(sys, "argv", [script, *documented, *map(str, arguments)])
        with matchbox.explain(strict=True):
            runpy.run_path(str(root / script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Other tests have the other cores.
    yield run
    torch.set_num_threads(threads)


def losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+  loss (\S+)", output, re.MULTILINE)]


def test_translation_learns_a_tsv_as_a_spreadsheet_saves_it(example, tmp_path):
    german = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
    rng = random.Random(0)
    sentences = [rng.sample(list(german), rng.randint(1, 4)) for _ in range(600)]
    lines = [f"{' '.join(s)}\t{' '.join(map(german.get, s))}\ta credit\r\n\r\n" for s in sentences]
    (tmp_path / "pairs.tsv").write_bytes("".join(lines).encode("utf-8-sig"))
    output = example(TRANSLATE, tmp_path / "pairs.tsv", "--steps=60")
    assert f"Stored {len(set(map(tuple, sentences)))} distinct pairs" in output
    assert float(re.search(r"Held out: .* word F1 (\S+)", output)[1]) > 0.9
    assert output.count("10 of 10 the same when translated alone") == 2


def test_translation_finds_djangos_german(root):
    import django

    read_pairs = runpy.run_path(str(root / "examples" / "translate.py"))["read_pairs"]
    assert ("Monday", "Montag") in read_pairs(root / django.__path__[0], "de")


def test_translation_names_a_line_without_a_tab(example, tmp_path):
    (tmp_path / "pairs.tsv").write_text("one\teins\ntwo zwei\n")
    with pytest.raises(SystemExit, match=r"pairs\.tsv, line 2"):
        example(TRANSLATE, tmp_path / "pairs.tsv")


def test_classification_learns_its_own_digits(example):
    found = losses(example(CLASSIFY, "--digits=40", "--epochs=20"))
    assert found[-1] < found[0] / 2


def test_classification_takes_images_of_any_mode(example, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(60):
        name, pixels = ("across", "down")[number % 2], np.zeros(rng.integers(8, 20, 2), np.uint8)
        (pixels.T if number % 2 else pixels)[::2] = 255
        (tmp_path / name).mkdir(exist_ok=True)
        mode = ["1", "L", "LA", "P", "RGBA"][number % 5]
        Image.fromarray(pixels).convert(mode).save(tmp_path / name / f"{number}.PNG")
    assert "Classified 6 of 6" in example(CLASSIFY, tmp_path, "--epochs=8")


@pytest.mark.parametrize("name, message", [(".hidden", "has no files"), ("a.txt", "20 images")])
def test_classification_refuses_a_folder_without_images(example, tmp_path, name, message):
    (tmp_path / name).write_text("Not an image.")
    with pytest.raises(SystemExit, match=message):
        example(CLASSIFY, tmp_path)


def test_episodes_resume_in_the_middle_of_an_epoch(example):
    options = "--episodes=60", "--epochs=10"
    unbroken = example(EPISODES, *options).splitlines()[-1]
    right, moves = map(int, re.match(r"Recognised (\d+) of (\d+)", unbroken).groups())
    assert right > 0.8 * moves
    assert "Recognised" not in example(STOP_EPISODES, *options)
    resumed = example(EPISODES, *options).splitlines()
    assert (resumed[1], resumed[-1]) == ("Resuming at epoch 7.41", unbroken)


def test_a_tree_lstm_names_the_functions_of_other_files(example):
    output = example(TREES, asyncio.__path__[0], "--classes=4", "--epochs=10")
    ours, _, commonest = map(float, re.findall(r"^  (\S+)  ", output, re.MULTILINE))
    assert ours > commonest + 0.15
    assert "equals the loop's" in output


def test_the_trees_need_enough_source(example, tmp_path):
    (tmp_path / "one.py").write_text("def get_one():\n    return 1\n")
    (tmp_path / "old.py").write_text("print 'Python 2'\n")
    for folder in tmp_path, tmp_path / "missing":
        with pytest.raises(SystemExit, match="too few files"):
            example(TREES, folder)


def test_prepared_batches_hold_all_tokens_of_the_long_enough_texts(example, tmp_path):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(["één", "two", "3"], k=rng.randrange(60))) for _ in range(300)]
    for part in range(2):
        with gzip.open(tmp_path / f"{part}.jsonl.gz", "wt") as file:
            for text in [*texts[part * 150 :][:150], None]:
                print(json.dumps({"body": text, "n": part}), file=file)
    options = "--key=body", "--length=48", f"--output={tmp_path / 'out'}"
    output = example(PREPARE, *sorted(tmp_path.glob("*.gz")), *options)
    kept = [text for text in texts if len(text.split()) >= 8]
    assert granular.open(tmp_path / "out" / "clean")[:]["body"] == kept
    stored = granular.open(tmp_path / "out" / "clean").lengths(slice(None), "tokens")
    delivered = re.findall(r": (\d+) tokens in", output.replace(",", ""))
    assert sum(map(int, delivered)) == stored.sum() and stored.max() > 48
    start = re.search(r"starts with: '([^']*)", output)[1]
    assert start and any(start in text for text in kept)


def test_preparing_finds_its_own_texts(example):
    assert float(re.search(r"Training: .* (\S+)% full", example(PREPARE))[1]) > 98


def test_a_policy_learns_from_windows_of_video(example, commands):
    scripts = [command[1] for command in commands("docs/examples.md")]
    output = example(scripts.index("examples/policy.py"), "--episodes=30", "--epochs=2")
    before, after = map(int, re.findall(r"follows (\d+) of 20", output))
    assert before < 5 and after > 15
