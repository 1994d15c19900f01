"""One base class for both of Lightning's namespaces."""

from importlib import import_module
from typing import TYPE_CHECKING

from lastgood.core.extras import missing_extra, warn_if_too_old


def _installed_callbacks() -> tuple[type, ...]:
    found = []
    errors = []
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(namespace).Callback)
        except ImportError as error:
            errors.append(error)
        else:
            warn_if_too_old(namespace.partition(".")[0])
    if not found:
        raise missing_extra("lightning", errors[0]) from errors[0]
    return tuple(dict.fromkeys(found))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as AnyCallback
else:

    class AnyCallback(*_installed_callbacks()):
        """A Trainer takes only instances of its own namespace's `Callback`."""


__all__ = ["AnyCallback"]
