"""The order of docs/architecture.md: no module imports from a later part, and none takes part in a cycle."""

import ast
import graphlib

from tests.support import ROOT

LAYERS = [
    [
        "environment",
        "errors",
        "files",
        "text",
        "ownership",
        "spec",
        "rle",
        "results",
        "geometry",
        "polygons",
        "classes",
        "concurrency",
        "prefetch",
        "demo",
    ],
    ["graph", "images", "gpu"],
    ["video", "models", "outputs", "sources"],
    ["tiling", "backends"],
    ["batching", "streaming", "tracking", "viewing", "detector"],
    ["export", "evaluation", "cluster", "job", "bench", "build", "serve"],
    ["cli", "__main__"],
]
ORDER = [part for layer in LAYERS for part in layer]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in (ROOT / "pipeline").rglob("*.py")}


def imports_of(path):
    """The modules of ours that a file imports, also inside functions and for type checking."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in MODULES else node.module)
    return found & MODULES.keys()


def test_each_part_imports_only_from_those_before_it():
    imports = {module: imports_of(path) for module, path in MODULES.items() if module != "pipeline"}

    def rank(module):
        """The package itself exports names of every layer, so none may import from it."""
        return ORDER.index(module.split(".")[1]) if "." in module else len(ORDER)

    assert {module.split(".")[1] for module in imports} <= set(ORDER)
    assert [(module, used) for module in imports for used in imports[module] if rank(used) > rank(module)] == []
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle
