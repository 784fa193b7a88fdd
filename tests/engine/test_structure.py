"""The package is layered as docs/code.md says."""

import ast
from pathlib import Path

import jppl

PACKAGE = Path(jppl.__file__).parent
LAYERS = [
    "_validation",
    "_predictions",
    "_stats",
    "_kernels",
    "_sharding",
    "_backends",
    "_engine",
    "_tally",
    "_functions",
    "_reports",
    "_evaluation",
    "models",
    "_cli",
]


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_layer_imports_only_those_before_it():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(LAYERS)
    for path in PACKAGE.glob("*/*.py"):
        layer = path.parent.name
        allowed = [layer] if layer == "_kernels" else LAYERS[: LAYERS.index(layer) + 1]
        used = {name.split(".")[1] for name in list_imports(path) if name.startswith("jppl.")}
        assert {name for name in used if name in LAYERS} <= set(allowed), path
