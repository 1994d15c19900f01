"""The package's shape: what it imports, and what it needs."""

import ast
import re

import pytest

from tests.support import ROOT, python
from tests.torch.support import pushed

SOURCE = ROOT / "callbacks" / "lastgood"
LAYERS = {
    "core": [],
    "store": ["core"],
    "report": ["core", "store"],
    "diagnosis": ["core"],
    "run": ["core", "store", "report", "diagnosis"],
    "torch": ["core", "store", "report", "diagnosis", "run"],
    "flax": ["core", "store", "report", "diagnosis", "run"],
    "lightning": ["core", "store", "report", "diagnosis", "run", "torch"],
    "cli": ["core", "store", "report", "run"],
}
BLOCK = "import sys; sys.modules.update(dict.fromkeys(sys.argv[1].split()))\n"
FRAMEWORKS = "torch jax flax optax orbax numpy lightning pytorch_lightning"


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    for path in (SOURCE / layer).rglob("*.py"):
        imported = re.findall(r"^\s*from lastgood\.(\w+)", path.read_text(), re.MULTILINE)
        assert set(imported) <= {layer, *LAYERS[layer]}, path


def test_private_attributes_of_frameworks_are_touched_only_in_private_py():
    for path in set(SOURCE.rglob("*.py")) - set(SOURCE.rglob("private.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
                own = ast.unparse(node.value) in ("self", "super()")
                assert own or node.attr in ("_replace", "_asdict"), f"{path}:{node.lineno}"


def test_a_run_can_be_read_with_no_framework(tmp_path):
    pushed(tmp_path, [1.0, float("nan")])
    code = "import lastgood as l; print(l.latest(sys.argv[2]), l.incidents(sys.argv[2])[0].action)"
    assert python(BLOCK + code, FRAMEWORKS, tmp_path).endswith("state.pt skip\n")


@pytest.mark.parametrize(
    ("extra", "absent"),
    [("torch", "torch"), ("flax", "orbax"), ("lightning", "lightning pytorch_lightning")],
)
def test_a_missing_framework_names_its_extra(extra, absent):
    assert f"lastgood[{extra}]" in python(BLOCK + f"import lastgood.{extra}", absent, returncode=1)


@pytest.mark.parametrize(
    ("extra", "absent"),
    [
        ("flax", "torch"),
        ("lightning", "jax lightning"),
        ("lightning", "jax pytorch_lightning"),
        ("torch", "jax lightning pytorch_lightning"),
    ],
)
def test_each_guard_needs_only_its_own_framework(extra, absent):
    code = f"import lastgood.{extra} as m; print(m.__all__)"
    assert re.search("Guard|LastGood", python(BLOCK + code, absent))
