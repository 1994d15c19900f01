"""For tests of a feature that the oldest supported version of a framework lacks."""

from importlib.metadata import version

import pytest
from packaging.requirements import Requirement


def has(requirement):
    parsed = Requirement(requirement)
    return parsed.specifier.contains(version(parsed.name), prereleases=True)


def needs(requirement):
    return pytest.mark.skipif(not has(requirement), reason=f"needs {requirement}")
