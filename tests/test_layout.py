"""The order of imports, for every module. Imports inside functions and for type checking count too."""

import ast
import graphlib

from tests.support import ROOT

LAYERS = [
    "errors",
    "schema",
    "base",
    "options",
    "reading",
    "encoding",
    "storage",
    "preprocessing",
    "loading",
    "model",
    "metrics",
    "monitoring",
    "serving",
    "evaluation",
    "training",
    "interop",
    "cli",
    "__main__",
]
# `data.train` is a torch dataset, and opening a dataset must not import torch.
THE_ONE_EXCEPTION = ("storage.dataset", "loading.dataset")
PACKAGE = ROOT / "dlrm_pipeline"
PATHS = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports_of(module):
    names = set()
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    own = {name.removeprefix("dlrm_pipeline.") for name in names if name.startswith("dlrm_pipeline.")}
    return {name for name in own & PATHS.keys() if (module, name) != THE_ONE_EXCEPTION}


def test_each_layer_imports_only_from_those_before_it():
    def layer(module):
        return LAYERS.index(module.partition(".")[0])

    imports = [(module, name) for module in PATHS for name in imports_of(module)]
    assert len(imports) > 400 and not [pair for pair in imports if layer(pair[0]) < layer(pair[1])]


def test_no_imports_form_a_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in PATHS}).static_order()
    assert set(order) == set(PATHS)


def test_no_package_imports_anything_by_itself():
    for module, path in PATHS.items():
        if module.endswith("__init__"):
            assert len(ast.parse(path.read_text()).body) == 1, f"{path} must hold its docstring alone"
