"""Frameworks are extras. One that is missing, or of the wrong version, is named at the start."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module

from packaging.version import InvalidVersion, Version

# As in pyproject.toml. An install without the extra does not check them.
OLDEST = {
    "torch": "2.6",
    "lightning": "2.2",
    "pytorch_lightning": "2.2",
    "transformers": "4.57",
    "accelerate": "1.10",
    "jax": "0.8",
    "flax": "0.12",
    "optax": "0.2.6",
    "orbax.checkpoint": "0.11.26",
}
OTHER_VERSION = "Upgrade lastgood, or install a version that its docs/install.md lists."

log = logging.getLogger("lastgood")


@contextmanager
def importing_extra(extra: str, *modules: str) -> Iterator[None]:
    """A block that imports a front end, and so the private names that it takes from `modules`."""
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            raise missing_extra(extra, error) from error
        warn_if_too_old(module)
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if str(error).startswith("lastgood."):
            raise  # the block has imported another front end, which says why it cannot be
        raise ImportError(
            f"lastgood.{extra} does not work with {installed(modules)}: {error}. {OTHER_VERSION}"
        ) from error


def missing_extra(extra: str, cause: ImportError) -> ImportError:
    return type(cause)(
        f"lastgood.{extra} cannot import its framework: {cause}. Install lastgood with its "
        f'"{extra}" extra, lastgood[{extra}].',
        name=cause.name,
    )


def warn_if_too_old(module: str) -> None:
    """`module` is one that has been imported."""
    if _is_too_old(module):
        log.warning(
            "lastgood supports %s %s and later. With %s it may not protect the run.",
            module,
            OLDEST[module],
            installed([module]),
        )


def require_recent(module: str) -> None:
    """For one that is known not to work below its oldest supported version."""
    if _is_too_old(module):
        raise NotImplementedError(
            f"{installed([module])} is too old for lastgood. Install {OLDEST[module]} or later."
        )


def _is_too_old(module: str) -> bool:
    found = release(module)
    return bool(module in OLDEST and found and found < Version(OLDEST[module]).release)


def installed(modules: Iterable[str]) -> str:
    """The packages of these imported modules, with their versions: "torch 2.6.0, numpy 2.0.2"."""
    packages = dict.fromkeys(m if m in OLDEST else m.partition(".")[0] for m in modules)
    return ", ".join(f"{package} {_version(package)}".strip() for package in packages)


def release(package: str) -> tuple[int, ...]:
    """The leading numbers of an imported package's version. Empty if it tells none."""
    try:
        return Version(_version(package)).release
    except InvalidVersion:
        return ()


def _version(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", ""))
