"""Patches, on a plain object."""

import copy
import inspect
import pickle

import pytest

from lastgood.runtime.patching import Patches, PatchPoint

GREET, NAME = PatchPoint("Greeter", "greet"), PatchPoint("Greeter", "name")


class Greeter:
    def __init__(self):
        self.name = "world"

    def greet(self, word="hello"):
        return f"{word} {self.name}"


def shout(greet, *args):
    return greet(*args).upper()


def exclaim(greet, *args):
    return greet(*args) + "!"


def test_patches_touch_one_object_and_leave_it_as_it_was():
    greeter = Greeter()
    with pytest.raises(KeyError), Patches() as patches:
        patches.wrap(greeter, GREET, shout)
        patches.wrap(greeter, GREET, exclaim)  # these patches already wrap it
        patches.replace(greeter, NAME, "you")
        assert (greeter.greet("hi"), Greeter().greet()) == ("HI YOU", "hello world")
        assert str(inspect.signature(greeter.greet)) == "(word='hello')"
        raise KeyError
    assert vars(greeter) == {"name": "world"}


def test_a_wrapper_under_somebody_elses_passes_its_calls_through():
    greeter, inner, outer = Greeter(), Patches(), Patches()
    inner.wrap(greeter, GREET, shout)
    outer.wrap(greeter, GREET, exclaim)
    inner.remove()
    assert greeter.greet() == "hello world!"
    outer.remove()
    assert greeter.greet() == "hello world"


def test_a_lasting_wrapper_replaces_an_earlier_one():
    greeter = Greeter()
    Patches(lasting=True).wrap(greeter, GREET, shout)
    Patches(lasting=True).wrap(greeter, GREET, exclaim)
    assert greeter.greet() == "hello world!"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_only_lasting_patches_and_calls_its_own_methods(duplicate):
    greeter = Greeter()
    Patches(lasting=True).wrap(greeter, GREET, shout)
    Patches().wrap(greeter, GREET, lambda greet: "a lambda does not pickle")
    copied = duplicate(greeter)
    copied.name = "copy"
    assert copied.greet() == "HELLO COPY"
