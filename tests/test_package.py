"""What each part of the package needs to have installed."""

import re
import sys
import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from lastgood.core import extras
from tests.support import ROOT, python
from tests.torch.support import pushed

BLOCK = "import sys; sys.modules.update(dict.fromkeys(sys.argv[1].split()))\n"
FRAMEWORKS = "torch jax flax optax orbax numpy lightning pytorch_lightning"


def floors():
    """The oldest version admitted of each requirement, which has no other limit."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    found = {}
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            (limit,) = requirement.specifier
            assert limit.operator == ">=", requirement
            version = Version(limit.version)
            assert found.setdefault(canonicalize_name(requirement.name), version) == version
    return found


def test_the_oldest_stack_has_the_oldest_version_of_every_requirement():
    files = (ROOT / "requirements" / name for name in ("oldest.txt", "oldest-base.txt"))
    lines = re.findall(r"^(\S+)==([\d.]+)$", "".join(path.read_text() for path in files), re.M)
    assert {canonicalize_name(name): Version(version) for name, version in lines} == floors()


def test_the_versions_that_give_a_warning_are_those_that_the_extras_exclude():
    warned = {canonicalize_name(name): Version(v) for name, v in extras.OLDEST.items()}
    assert warned.items() <= floors().items()


@pytest.mark.parametrize(
    ("version", "warns"),
    [("2.5.1+cu124", True), ("2.6.0a0+git1a2b", False), ("2.10.0", False), ("unknown", False)],
)
def test_a_framework_that_is_too_old_gives_a_warning(version, warns, monkeypatch, said):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
        with extras.importing_extra("torch", "torch"):
            pass
    assert len(said(f"supports torch 2.6 and later. With torch {version} it")) == warns
    assert len(said()) == warns


@pytest.mark.slow
def test_a_pytorch_that_lacks_something_is_named_on_import():
    code = """
        import torch, torch._dynamo
        from torch.utils.data import DataLoader
        for owner, name in (DataLoader, "_get_iterator"), (torch.nn.Module, "_call_impl"):
            original = getattr(owner, name)
            delattr(owner, name)
            try:
                import lastgood.torch
            except (ImportError, NotImplementedError) as error:
                print(str(error).replace(torch.__version__, "X"))
            setattr(owner, name, original)
    """
    patched, used = python(code).splitlines()[:2]
    assert re.search(r"with torch X, which lacks .*: DataLoader._get_iterator\.", patched)
    assert re.search(r"lastgood.torch does not work with torch X, .*_call_impl", used)


def test_a_run_can_be_read_with_no_framework(tmp_path):
    pushed(tmp_path, [1.0, float("nan")])
    code = "import lastgood as l; print(l.latest(sys.argv[2]), l.incidents(sys.argv[2])[0].action)"
    assert python(BLOCK + code, FRAMEWORKS, tmp_path).endswith("state.pt skip\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "absent"),
    [
        ("torch", "torch"),
        ("flax", "orbax"),
        ("lightning", "lightning pytorch_lightning"),
        ("transformers", "accelerate"),
    ],
)
def test_a_missing_framework_names_its_extra(extra, absent):
    assert f"lastgood[{extra}]" in python(BLOCK + f"import lastgood.{extra}", absent, returncode=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "absent"),
    [
        ("flax", "torch"),
        ("lightning", "jax lightning"),
        ("lightning", "jax pytorch_lightning"),
        ("torch", "jax lightning pytorch_lightning accelerate transformers"),
        ("transformers", "jax lightning pytorch_lightning peft"),
    ],
)
def test_each_guard_needs_only_its_own_framework(extra, absent):
    code = f"import lastgood.{extra} as m; print(m.__all__)"
    assert re.search("Guard|LastGood", python(BLOCK + code, absent))
