"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import importlib
import re
from collections import Counter

import pytest

from lastgood.runtime.patching import PatchPoint
from lastgood.runtime.run import Run
from tests.support import ROOT

SOURCE = ROOT / "callbacks" / "lastgood"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts): ast.parse(path.read_text())
    for path in sorted(SOURCE.rglob("*.py"))
}

BELOW_RUNTIME = ["core", "storage", "detection", "diagnosis", "recovery", "report"]
LAYERS = {
    "core": [],
    "storage": ["core"],
    "diagnosis": ["core"],
    "detection": ["core", "diagnosis"],
    "recovery": ["core", "detection"],
    "report": ["core", "storage"],
    "runtime": BELOW_RUNTIME,
    "torch": [*BELOW_RUNTIME, "runtime"],
    "flax": [*BELOW_RUNTIME, "runtime"],
    "lightning": [*BELOW_RUNTIME, "runtime", "torch"],
    "transformers": [*BELOW_RUNTIME, "runtime", "torch"],
    "scan": ["core", "storage", "runtime"],
    "cli": ["core", "storage", "report", "scan"],
}
FRONT_ENDS = ("torch", "lightning", "transformers", "flax")
# The rest of `runtime` is a `Run`'s own parts.
FOR_FRONT_ENDS = {
    "run",
    "run_state",
    "verdict",
    "protocols",
    "distributed",
    "patching",
    "loop_guard",
    "cursor",
}
FOR_FRONT_ENDS |= {"early_stop", "user_saves", "capture", "walk", "inventory", "window"}
FOR_FRONT_ENDS |= {"deaths", "guarded_method", "held", "streams"}
# Undocumented names of the frameworks that have no underscore to give them away.
INTERNALS = {
    *("fit_loop", "epoch_loop", "prefetch_batches", "has_reset", "forked_name", "batch_progress"),
    *("overloadpacket", "alias_info", "found_inf", "storage_data", "FunctionCtx"),
    *("source_info", "get_bind_params", "partial_eval", "packed_state"),
}


def imports(tree):
    """The modules of this package that `tree` imports, anywhere in it."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    own = (name.removeprefix("lastgood.") for name in names if name.startswith("lastgood."))
    return {name for name in own if name in MODULES}


def foreign_private_names(tree):
    """Private attributes of anything but `self`, and private names taken from other modules."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            found.append(node.attr)
        elif isinstance(node, ast.ImportFrom):
            found += [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and re.fullmatch(
            "(get|set|has)attr", ast.unparse(node.func)
        ):
            found.append(str(getattr(node.args[1], "value", "")))
    allowed = ("_replace", "_asdict", "_make", "_compat")
    return [name for name in found if re.match("_[a-zA-Z]", name) and name not in allowed]


def imported_parts_of_the_run(tree):
    used = {name.partition(".")[2] for name in imports(tree) if name.startswith("runtime.")}
    return sorted(used - FOR_FRONT_ENDS)


def modules_in(*packages):
    found = {name: tree for name, tree in MODULES.items() if name.split(".")[0] in packages}
    assert {name.split(".")[0] for name in found} == set(packages)
    return found.items()


def test_every_package_has_a_layer():
    assert {name.split(".")[0] for name in MODULES if "." in name} == LAYERS.keys()


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    for name, tree in modules_in(layer):
        imported = {module.split(".")[0] for module in imports(tree)}
        assert imported <= {layer, *LAYERS[layer]}, name


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({name: imports(tree) for name, tree in MODULES.items()}).prepare()


def test_no_two_classes_have_one_name():
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    # The public front ends.
    assert {name: count for name, count in names.items() if count > 1} == {
        "Guard": 2,
        "LastGood": 2,
    }


def test_front_ends_make_none_of_the_runs_parts():
    for name, tree in modules_in(*FRONT_ENDS):
        assert imported_parts_of_the_run(tree) == [], name
    code = "from lastgood.runtime import signals, run"
    assert imported_parts_of_the_run(ast.parse(code)) == ["signals"]


def test_a_run_has_few_methods():
    assert len([name for name in vars(Run) if not name.startswith("_")]) <= 14


def test_nothing_is_found_through_the_garbage_collector():
    for name, tree in MODULES.items():
        assert set(re.findall(r"\bgc\.(\w+)", ast.unparse(tree))) <= {"collect"}, name


def test_private_names_and_framework_internals_are_used_only_in_compat_files():
    """This also covers a private part of the run under any other variable's name."""
    for name, tree in MODULES.items():
        if not name.endswith("._compat"):
            assert foreign_private_names(tree) == [], name
    # `scan` reads the frameworks' files, and never their objects.
    for name, tree in modules_in(*FRONT_ENDS):
        if not name.endswith("._compat"):
            code = ast.unparse(tree).replace("lastgood.lightning.fit_loop", "")
            assert not INTERNALS & set(re.findall(r"""[.'](\w+)""", code)), name


def test_the_manual_lists_every_patch():
    declared = [
        f"{point.owner}.{point.attribute}"
        for package in FRONT_ENDS
        for point in vars(importlib.import_module(f"lastgood.{package}._compat")).values()
        if isinstance(point, PatchPoint)
    ]
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "patches.md").read_text(), re.MULTILINE)
    assert sorted(re.findall("`(.*?)`", " ".join(rows))) == sorted(declared)
    for name, tree in MODULES.items():
        assert name.endswith("._compat") or not re.search(
            r"= PatchPoint\(|, PatchPoint\(", ast.unparse(tree)
        )


def removals(tree):
    """The calls that can remove or replace a file. `replace` alone is also a string's."""
    names = {"unlink", "rmtree", "rmdir", "removedirs", "rename", "rm", "rm_file", "mv"}
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_move = ast.unparse(node) in ("os.replace", "os.remove", "shutil.move")
            found += [node.attr] * (is_move or node.attr in names)
        elif isinstance(node, ast.ImportFrom) and node.module in ("os", "shutil"):
            found += [alias.name for alias in node.names]
    return found + re.findall(r"overwrite'?[=:] ?True", ast.unparse(tree))


def test_only_one_module_removes_or_replaces_files():
    assert {name for name, tree in MODULES.items() if removals(tree)} == {"storage.owned"}
    for code in (
        "path.unlink()",
        "os.replace(a, b)",
        "f(**{'overwrite': True})",
        "f(overwrite=True)",
    ):
        assert removals(ast.parse(code)), code
