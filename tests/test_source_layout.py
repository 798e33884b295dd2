"""Tests of the conventions that keep the source tree navigable."""

import ast
from collections import Counter
from pathlib import Path

import panoweave

MODULE_PATHS = sorted(Path(panoweave.__file__).parent.rglob("*.py"))
MAX_MODULES_PER_DIRECTORY = 11


def test_directories_stay_within_module_limit():
    counts = Counter(path.parent for path in MODULE_PATHS if path.name != "__init__.py")
    assert {directory.name: count for directory, count in counts.items() if count > MAX_MODULES_PER_DIRECTORY} == {}


def test_class_names_are_unique():
    nodes = (node for path in MODULE_PATHS for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
