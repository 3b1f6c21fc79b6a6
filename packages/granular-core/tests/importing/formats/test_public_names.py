"""Granular's own importers use no more of `granular.importing` than a plugin could."""

import ast
from pathlib import Path

from granular import importing


def test_formats_import_only_public_names():
    for file in Path(importing.formats.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            module = node.module if isinstance(node, ast.ImportFrom) else ""
            if module.startswith("granular.importing") and ".formats" not in module:
                assert {alias.name for alias in node.names} <= {*importing.__all__}, file
