"""Small checkpoints."""

import torch

NAN, INF = float("nan"), float("inf")


def weights(*shape, put=None, dtype=torch.float32):
    """Random values, of which the last is `put`."""
    values = torch.randn(*shape or (4, 3), generator=torch.Generator().manual_seed(0))
    if put is not None:
        values.view(-1)[-1] = put
    return values.to(dtype)


def causal(size=5):
    return torch.full((size, size), -INF).triu(1)


def save(content, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path, **options)
    return path


def cut(path, keep=0.5):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * keep)])
