"""Each public name has a docstring whose example runs, and `docs/api.md` agrees with the code."""

import doctest
import importlib
import inspect
import re

import pytest

from tests.support import ROOT

MODULES = [
    "lastgood",
    *(f"lastgood.{name}" for name in ("torch", "flax", "lightning", "transformers")),
]
REFERENCE = (ROOT / "docs" / "api.md").read_text()
# Their other methods are the hooks of a framework's callback.
CALLBACK_MEMBERS = ("step", "last_incident")


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if name != "__version__":
                yield pytest.param(getattr(module, name), id=f"{module.__name__}.{name}")


each_public_object = pytest.mark.parametrize("public", list(public_objects()))


def members(public):
    """The methods and properties that this package gives a class."""
    found = {}
    for name, member in inspect.getmembers(public) if inspect.isclass(public) else ():
        function = getattr(member, "fget", member)
        ours = inspect.isroutine(function) and "lastgood" in str(
            getattr(function, "__module__", "")
        )
        if ours and not name.startswith("_"):
            found[name] = member
    return {name: found[name] for name in CALLBACK_MEMBERS} if "LastGood" in str(public) else found


def parameters(function):
    """Not those of an error, which users never make, nor the fields of Flax's own `TrainState`."""
    if isinstance(function, property) or (
        inspect.isclass(function) and issubclass(function, Exception)
    ):
        return []
    inherited = getattr(getattr(function, "__base__", None), "__dataclass_fields__", ())
    found = inspect.signature(function).parameters.values()
    return [parameter for parameter in found if parameter.name not in ("self", *inherited)]


def run_example(documented, names):
    example = doctest.DocTestParser().get_doctest(documented.__doc__, {}, str(documented), None, 0)
    example.globs = names
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    results = runner.run(example, out=report.append, clear_globs=False)
    assert not results.failed, "".join(report)
    return results.attempted


@pytest.mark.slow
@each_public_object
def test_the_examples_run(public, tmp_path, monkeypatch):
    """A method's example goes on from that of its class."""
    for name, member in {"itself": None, **members(public)}.items():
        if isinstance(member, property) and ">>>" not in member.__doc__:
            continue
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        names = {}
        assert run_example(public, names)
        assert member is None or run_example(member, names), name
        if hasattr(names.get("guard"), "close"):
            names["guard"].close()


@each_public_object
def test_the_docstrings_explain_every_argument(public):
    for function in (public, *members(public).values()):
        for parameter in parameters(function):
            assert re.search(rf"[ *]{parameter.name}[:,] ", function.__doc__), parameter.name


@each_public_object
def test_the_reference_has_every_name_and_argument(public):
    code = " ".join(re.findall(r"`([^`]+)`", REFERENCE))
    if public.__name__ == "Origin":
        code += (ROOT / "docs" / "diagnosis.md").read_text()
    names = {public.__name__, *members(public)}
    for function in (public, *members(public).values()):
        names |= {parameter.name for parameter in parameters(function)}
    assert names - {"lastgood"} <= set(re.findall(r"\w+", code))


def test_the_defaults_in_the_reference_are_the_real_ones():
    real = set()
    for (public,), *_ in public_objects():
        for function in (public, *members(public).values()):
            real |= {f"{each.name}={each.default!r}" for each in parameters(function)}
    stated = re.findall(r"[`( ](\w+=(?:[\w.]+|\(\)))[`,)]", REFERENCE)
    assert len(stated) > 20
    assert set(stated) <= real
