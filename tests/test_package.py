import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import distmono as dm

PUBLIC_NAMES = [
    "AlgebraicMultigrid",
    "Burgers",
    "Client",
    "Constant",
    "ConvergenceWarning",
    "Corrosion",
    "Darcy",
    "Direct",
    "Energy",
    "Family",
    "GaussSeidel",
    "Grid",
    "Helmholtz",
    "Hints",
    "InputError",
    "Jacobi",
    "Method",
    "Model",
    "Multigrid",
    "NeuralCorrector",
    "Nonlinear",
    "Once",
    "Oracle",
    "Poisson",
    "SOR",
    "ScreenedPoisson",
    "Solution",
    "Solver",
    "System",
    "Transform",
    "Transport",
    "TwoGrid",
    "cluster",
    "evolve",
    "fit",
    "fit_coarse",
    "fit_solver",
    "load",
    "register_expert",
    "register_problem",
    "retrain",
    "solve",
]


def test_the_public_names_are_the_promised_ones():
    """Users' programs rely on each, so a name may join this list but not leave it."""
    assert sorted(dm.__all__) == PUBLIC_NAMES
    assert [getattr(dm, name).__name__ for name in PUBLIC_NAMES] == PUBLIC_NAMES


def test_the_library_never_imports_ray():
    program = (
        "import sys; from distmono import *; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    )
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert shown.strip() == "['torch']"


def sources():
    root = Path(dm.__file__).parent
    return {str(path.relative_to(root)): ast.parse(path.read_text()) for path in root.rglob("*.py")}


def test_no_two_types_share_a_name():
    """Aliases count too, but for the commands' options, which are named after their flags."""
    counts = Counter()
    for path, tree in sources().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                counts[node.name] += 1
            elif isinstance(node, ast.Assign | ast.AnnAssign) and not path.startswith("cli"):
                alias = re.match(r"([A-Z][a-z]\w*)(?::| = (?!TypeVar))", ast.unparse(node))
                counts.update(alias.groups() if alias else ())
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_modules_need_each_other():
    """Imports inside functions and for type checkers count too."""
    graph = grimp.build_graph("distmono", cache_dir=None)
    needs = {
        module: {
            other
            for other in graph.find_modules_directly_imported_by(module)
            if not module.startswith(f"{other}.")  # Its own package is imported in any case.
        }
        for module in graph.modules
    }
    assert set(TopologicalSorter(needs).static_order()) == graph.modules
