"""The code that resumes a run."""

from typing import Literal

from lastgood.storage import layout

Framework = Literal["lightning", "transformers", "torch", "flax"]

# By the name of the file or folder that the framework opens.
_FRAMEWORKS: dict[str, Framework] = {
    layout.TORCH_ENTRY: "torch",
    layout.TORCH_SHARDED_ENTRY: "torch",
    layout.FLAX_ENTRY: "flax",
}

_LINES: dict[Framework, str] = {
    "lightning": "trainer.fit(model, ckpt_path=lastgood.latest({!r}))",
    "transformers": "trainer.train(resume_from_checkpoint=lastgood.latest({!r}))",
    "torch": "guard.restore(), with Guard({!r}, model, optimizer)",
    "flax": "state = guard.restore(state), with Guard({!r})",
}
_WITH_RATE: dict[Framework, str] = {
    "lightning": "LastGood({root!r}, resume=True, resume_lr={lr:.3g})",
    "transformers": "LastGood(trainer, {root!r}, resume=True, resume_lr={lr:.3g})",
    "torch": "guard.restore(lr={lr:.3g})",
}
_LOWER = 0.1  # the factor that a halt suggests


def framework_of(entry: str) -> Framework | None:
    if entry.endswith(".ckpt"):
        return "lightning"
    return "transformers" if layout.TRAINER_ENTRY.fullmatch(entry) else _FRAMEWORKS.get(entry)


def line(framework: Framework, root: str) -> str:
    """For the newest run in `root`."""
    return _LINES[framework].format(root)


def line_with_rate(framework: Framework, root: str, lr: float) -> str:
    return _WITH_RATE[framework].format(root=root, lr=lr)


def line_with_lower_rate(framework: Framework, root: str, lr: float | None) -> str | None:
    """`lr` is the run's learning rate, if its checkpoints hold that."""
    if framework == "flax":
        return "state = guard.restore(state)  # with the lower rate in its optimizer"
    return line_with_rate(framework, root, _LOWER * lr) if lr else None


def line_for_other(framework: Framework, checkpoint: str) -> str:
    """For a run that is not the newest in a `dirpath`, which is the only one that guards resume."""
    if framework == "lightning":
        return f"trainer.fit(model, ckpt_path={checkpoint!r})"
    if framework == "transformers":
        return f"trainer.train(resume_from_checkpoint={checkpoint!r})"
    return f"{line(framework, 'NEW')}, once this run's folder is the only one in NEW"
