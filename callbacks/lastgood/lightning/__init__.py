"""The callback for `lightning.pytorch` and `pytorch_lightning`."""

from lastgood.core.extras import require_extra

require_extra("lightning", "torch", "numpy")

from lastgood.lightning.callback import LastGood  # noqa: E402

__all__ = ["LastGood"]
