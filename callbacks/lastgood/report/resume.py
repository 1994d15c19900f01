"""The code that resumes a run."""

from typing import Literal

from lastgood.storage import layout

Framework = Literal["lightning", "torch", "flax"]

# By the name of the file or folder that the framework opens.
FRAMEWORKS: dict[str, Framework] = {
    layout.LIGHTNING_ENTRY: "lightning",
    layout.TORCH_ENTRY: "torch",
    layout.TORCH_SHARDED_ENTRY: "torch",
    layout.FLAX_ENTRY: "flax",
}

_LINES: dict[Framework, str] = {
    "lightning": "trainer.fit(model, ckpt_path=lastgood.latest({!r}))",
    "torch": "guard.restore(), with Guard({!r}, model, optimizer)",
    "flax": "state = guard.restore(state), with Guard({!r})",
}


def line(framework: Framework, root: str) -> str:
    """For the newest run in `root`."""
    return _LINES[framework].format(root)


def line_for_other(framework: Framework, checkpoint: str) -> str:
    """For a run that is not the newest in a `dirpath`, which is the only one that guards resume."""
    if framework == "lightning":
        return f"trainer.fit(model, ckpt_path={checkpoint!r})"
    return f"{line(framework, 'NEW')}, once this run's folder is the only one in NEW"
