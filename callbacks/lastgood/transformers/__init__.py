"""The callback for Hugging Face's `Trainer`."""

from lastgood.core.extras import importing_extra

with importing_extra("transformers", "torch", "transformers", "accelerate"):
    from lastgood.transformers.callback import LastGood

__all__ = ["LastGood"]
