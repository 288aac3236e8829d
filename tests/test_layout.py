"""The order of imports, for every module. Imports inside functions and for type checking count too."""

import ast
import graphlib
import subprocess
import sys

from dlrm_pipeline import registry
from tests.support import ROOT

CORE = [
    "errors",
    "registry",
    "base",
    "jit",
    "options",
    "cells",
    "columns",
    "reading",
    "encoding",
    "storage",
    "preprocessing",
    "loading",
    "model",
    "metrics",
    "training",
]
AROUND_THE_CORE = [
    "features",
    "backends",
    "search",
    "checks",
    "reporting",
    "scoring",
    "evaluation",
    "generating",
    "jobs",
    "backtesting",
    "server",
    "interop",
    "cli",
    "__main__",
]
LAYERS = CORE + AROUND_THE_CORE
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
    return {name.removeprefix("dlrm_pipeline.") for name in names if name.startswith("dlrm_pipeline.")} & PATHS.keys()


def test_each_layer_imports_only_from_those_before_it():
    def layer(module):
        return LAYERS.index(module.partition(".")[0])

    imports = [(module, name) for module in PATHS for name in imports_of(module)]
    assert len(imports) > 400 and not [pair for pair in imports if layer(pair[0]) < layer(pair[1])]


def test_no_imports_form_a_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in PATHS}).static_order()
    assert set(order) == set(PATHS)


def test_no_features_or_back_ends_import_each_other_in_a_circle():
    def folder(module):
        return ".".join(module.split(".")[:2])

    imports = {folder(module): set() for module in PATHS if module.startswith(("features.", "backends."))}
    for module in (module for module in PATHS if folder(module) in imports):
        imports[folder(module)] |= (set(map(folder, imports_of(module))) & imports.keys()) - {folder(module)}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(imports)


def test_no_package_imports_anything_by_itself():
    for module, path in PATHS.items():
        if module.endswith("__init__"):
            assert len(ast.parse(path.read_text()).body) == 1, f"{path} must hold its docstring alone"


def test_every_entry_of_the_registry_exists():
    tables = [value for name, value in vars(registry).items() if name.isupper()]
    paths = [path for table in tables for path in (table.values() if isinstance(table, dict) else [table])]
    paths = [path for entry in paths for path in (entry if isinstance(entry, registry.Task) else [entry])]
    assert len(paths) > 40 and all(callable(registry.find(path)) for path in paths)


MAIN_JOB = """
import sys
import dlrm_pipeline as dp
from dlrm_pipeline import registry
registry.BACKENDS.clear()
data = dp.preprocess(sys.argv[1], "data", quiet=True)
dp.train(data, "run", preset="dlrm-kaggle", max_steps=3,  no_report=True, quiet=True)
print(*sys.modules)
"""


def test_criteo_rows_reach_a_checkpoint_with_no_feature_or_back_end_loaded(log, tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", MAIN_JOB, log], cwd=tmp_path, text=True)
    loaded = [name.removeprefix("dlrm_pipeline.") for name in printed.split() if name.startswith("dlrm_pipeline.")]
    assert "training.loop" in loaded
    assert not [name for name in loaded if name.startswith(("features", "backends", "search", "server", "interop"))]
