"""The train-state hook: it checks gradients and skips bad updates inside the user's own `jit`."""
