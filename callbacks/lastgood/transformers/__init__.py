"""The callback for Hugging Face's `Trainer`."""

from lastgood.core.extras import require_extra

require_extra("transformers", "torch", "transformers", "accelerate")

from lastgood.transformers.callback import LastGood  # noqa: E402

__all__ = ["LastGood"]
