"""Most benchmarks take minutes, so no test runs them, and a rename in Baton would break them unnoticed."""

import ast
import importlib
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PACKAGES = {file.parent.name for file in REPOSITORY.glob("*/__init__.py")}
FILES = sorted((REPOSITORY / "benchmarks").rglob("*.py"))


def names_from_baton(file):
    """Each module and name that the file imports from Baton's packages, also within its functions."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in PACKAGES:
            for alias in node.names:
                yield node.module, alias.name


@pytest.mark.slow
def test_the_benchmarks_import_only_names_that_exist():
    imports = {pair for file in FILES for pair in names_from_baton(file)}
    assert ("baton.cli.main", "main") in imports
    for module, name in sorted(imports):
        if not hasattr(importlib.import_module(module), name):
            importlib.import_module(f"{module}.{name}")
