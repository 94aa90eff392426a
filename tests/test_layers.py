"""Folders are layers: each imports only from itself and those before it."""

import ast
from pathlib import Path

import pytest

import cemjax

ROOT = Path(cemjax.__file__).parent
LAYERS = [
    "_backend",
    "tables",
    "model",
    "data",
    "preparation",
    "methods",
    "fitting",
    "prediction",
    "trend",
    "ensemble",
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}.".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "cemjax")


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("rank", range(len(LAYERS)), ids=LAYERS)
def test_a_layer_imports_only_from_those_before_it(rank):
    for path in (ROOT / LAYERS[rank]).glob("*.py"):
        assert set(imported_layers(path)) <= set(LAYERS[: rank + 1]), path.name
