"""The guard for plain PyTorch and Fabric."""

from lastgood.core.extras import require_extra

require_extra("torch", "torch", "numpy")

from lastgood.torch.debugging import diagnose, rerun  # noqa: E402
from lastgood.torch.guard import Guard  # noqa: E402

__all__ = ["Guard", "diagnose", "rerun"]
