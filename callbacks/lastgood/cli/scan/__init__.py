"""`lastgood scan`: finds checkpoints, and judges their tensors."""
