"""What each part of the package needs to have installed."""

import re

import pytest

from tests.support import python
from tests.torch.support import pushed

BLOCK = "import sys; sys.modules.update(dict.fromkeys(sys.argv[1].split()))\n"
FRAMEWORKS = "torch jax flax optax orbax numpy lightning pytorch_lightning"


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
