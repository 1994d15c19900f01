"""The guard for plain PyTorch and Fabric."""

from lastgood.core.extras import importing_extra

with importing_extra("torch", "torch", "numpy"):
    from lastgood.torch.debugging import diagnose, rerun
    from lastgood.torch.guard import Guard

__all__ = ["Guard", "diagnose", "rerun"]
