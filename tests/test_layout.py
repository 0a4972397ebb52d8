"""The package keeps its floor plan. The layers themselves are checked by `lint-imports`."""

import ast
import collections
import graphlib
import pathlib

import grimp

import jaxvars as jv

PACKAGE = pathlib.Path(jv.__file__).parent
#: These belong to Python itself.
FOREIGN = {"_replace", "_asdict", "_fields", "_getframe", "_exit", "_register_atexit"}


def test_imports_make_no_circle_even_through_a_packages_own_file():
    graph = grimp.build_graph("jaxvars", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_folder_is_crowded():
    files = (path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py")
    counts = collections.Counter(path.parent for path in files)
    assert [folder for folder, count in counts.items() if count > 15] == []


def test_no_package_reaches_into_anothers_private_attributes():
    own, reached = collections.defaultdict(set), []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                own[path.parent].add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                own[path.parent].add(node.target.id)
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1:2]:
                if ast.unparse(node.value) not in ("self", "cls", "super()"):
                    reached.append((path, node.attr))
                elif isinstance(node.ctx, ast.Store):
                    own[path.parent].add(node.attr)
    assert [(path, x) for path, x in reached if x not in own[path.parent] | FOREIGN] == []
