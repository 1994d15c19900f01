"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

from lastgood.core.extras import importing_extra

with importing_extra("lightning", "torch", "numpy"):
    from lastgood.lightning.callback import LastGood

__all__ = ["LastGood"]
