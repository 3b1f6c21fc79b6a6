"""Matchbox in a Jupyter kernel, in terminal IPython, at the prompt and in a spawned process."""

import os
import subprocess
import sys

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

SETUP = """\
import torch, matchbox
signs = matchbox.MaskedBatch.fromlist([torch.ones(1, 2), -torch.ones(1, 3)])
"""
SIGN = """\
@matchbox.batch
def sign(x):
    return {} if x.sum() > 0 else -1

"""
SHOW = "print(sign(signs).examples())\n"
HELPER = "def helper(x):\n    return '{}' if x.sum() > 0 else 'no'\n"
# Each cell, and what it must print.
CELLS = [
    (SETUP, ""),
    (SIGN.format(1) + SHOW, "[1, -1]"),
    ("old = sign\n" + SIGN.format(2) + SHOW + "print(old(signs).examples())", "[2, -1]\n[1, -1]"),
    (SIGN.format(1) + SHOW, "[1, -1]"),
    ("import asyncio\n%xmode Context\nawait asyncio.sleep(0)\n" + SIGN.format(3) + SHOW, "[3, -1]"),
    ("%%time\n\n%xmode Context\n" + SIGN.format(4) + SHOW, "[4, -1]"),
    ("%%time\n" + HELPER.format("first"), ""),
    ("first = helper", ""),
    ("%%time\n" + HELPER.format("second"), ""),
    ("print(matchbox.batch(lambda x: first(x) + helper(x))(signs).examples())", "['firstsecond',"),
    ("%%capture\n" + SIGN.format(5), ""),
    (SHOW, "[5, -1]"),
]


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


def test_the_example_notebook_and_a_session_after_it(root, tmp_path):
    notebook = nbformat.read(root / "examples" / "notebook.ipynb", as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    start = len(notebook.cells)
    notebook.cells += [nbformat.v4.new_code_cell(code) for code, _ in CELLS]
    failing = SIGN.format("x.view(7)") + SHOW
    notebook.cells.append(
        nbformat.v4.new_code_cell(failing, metadata={"tags": ["raises-exception"]})
    )
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=100, resources=resources).execute()

    printed = ["".join(o.get("text", "") for o in c.get("outputs", ())) for c in notebook.cells]
    assert "Every op ran batched." in "".join(printed[:start])
    for (code, expected), text in zip(CELLS, printed[start:-1], strict=True):
        assert expected in text, code
    shown = "".join(notebook.cells[-1].outputs[0].traceback)
    assert "view" in shown and f"matchbox{os.sep}flow" not in shown


def run(*arguments, typed=None):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, input=typed, text=True, capture_output=True, check=False)
    return done.stdout + done.stderr


def test_terminal_ipython():
    typed = SETUP + SIGN.format(1) + SHOW
    assert "[1, -1]" in run("-m", "IPython", "--simple-prompt", "--no-banner", typed=typed)


def test_the_plain_prompt():
    text = run("-i", typed=SETUP + SIGN.format(1) + SHOW)
    assert ("[1, -1]" if sys.version_info >= (3, 13) else "in IPython or in a notebook") in text


def test_a_spawned_process(tmp_path):
    script = f"""{SETUP}
{SIGN.format(1)}
class Model(torch.nn.Module):
    def forward(self, x):
        return 2 if x.sum() > 0 else -2

def work(functions, x):
    print([function(x).examples() for function in functions])

if __name__ == "__main__":
    functions = sign, matchbox.batch(Model()), matchbox.batch(Model().forward)
    torch.multiprocessing.get_context("spawn").Process(target=work, args=(functions, signs)).start()
"""
    (tmp_path / "main.py").write_text(script)
    assert "[[1, -1], [2, -2], [2, -2]]" in run(tmp_path / "main.py")
