"""Which of bagfile's modules load which."""

import ast
import graphlib
import pathlib
import subprocess
import sys

import bagfile


def test_local_files_load_no_cloud_module(tmp_path):
    script = """
import sys, bagfile, bagfile.lowlevel
bagfile.network.attempts = 3
with bagfile.BagWriter(sys.argv[1]) as writer:
    writer.append(b"a")
assert bagfile.BagReader(sys.argv[1])[:] == [b"a"]
print([name for name in sys.modules if name.startswith(("bagfile.cloud", "obstore"))])
"""
    command = [sys.executable, "-c", script, tmp_path / "x.bag"]
    assert subprocess.check_output(command, text=True).strip() == "[]"


def test_there_is_no_import_circle_even_inside_functions():
    top = pathlib.Path(bagfile.__file__).parent
    files = {
        ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in top.rglob("*.py")
    }
    imports = graphlib.TopologicalSorter()
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                submodule = f"{node.module}.{alias.name}"
                imports.add(module, submodule if submodule in files else node.module)
    imports.prepare()  # Raises a CycleError that lists the modules.
