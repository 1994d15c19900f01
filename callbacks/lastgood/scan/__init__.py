"""The work of `lastgood scan`: finds any program's checkpoints, and checks their tensors."""
