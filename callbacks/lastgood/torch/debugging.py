"""`diagnose` and `rerun`: a diagnosis with no guard, and a saved failing step run again."""

import inspect
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lastgood.core.incident import Origin, Phase
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis import examination, raised
from lastgood.storage import failed_batch, runs
from lastgood.storage.failed_batch import FailureSource
from lastgood.torch import _compat, rng, tree
from lastgood.torch.batch import TorchBatch
from lastgood.torch.checks.exact import ExactCheck
from lastgood.torch.replay import error_evidence
from lastgood.torch.replay.runner import FailedStep, ReplayScript, TorchReplay
from lastgood.torch.replay.side_effects import UndoSideEffects
from lastgood.torch.state import TrainingState


def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Origin | None:
    """Finds where a NaN or Inf in a function's loss, or in that loss's gradients, is made.

    It needs no guard. `fn` is run several times, always from the present random state. Weights,
    buffers, `.grad`, modules' attributes and the random streams are left as they were.

    Args:
        fn: Returns the loss: alone, under the name "loss", or as its first scalar that has a
            gradient. With none of those, every tensor that it returns is checked.
        *args, **kwargs: Its arguments. Rows are looked for among their tensors.

    Returns:
        The origin, which prints as a halt's account does. None if all is finite.

    Raises:
        Exception: Whatever `fn` raises, unless a NaN or Inf is the cause.

    Example:
        >>> import torch
        >>> from lastgood.torch import diagnose
        >>> weight = torch.ones((), requires_grad=True)
        >>> origin = diagnose(lambda x: torch.sqrt(weight * x).sum(), torch.tensor([4.0, 0.0, 1.0]))
        >>> origin.phase, origin.op, origin.rows
        ('backward', 'sqrt', (1,))
    """
    if not callable(fn):
        raise TypeError(f"`diagnose` takes a function and then its arguments, not {fn!r}.")
    function = _LossFunction(fn, args, kwargs)
    try:
        phase = function.failed_phase()
    except Exception as error:
        if not error_evidence.is_worth_testing(error, bool(function.batch.nonfinite())):
            raise
        replay = function.replay("forward", raised.site_of(error))
        if replay.run_finite(to_the_end=True) is None:
            raise
        return examination.find_origin(replay, function.batch)
    return phase and examination.find_origin(function.replay(phase), function.batch)


def rerun(fn: Callable[..., Any], failure: FailureSource, *, model: nn.Module | None = None) -> Any:
    """Runs a failed step again on its saved batch and random numbers, as for a debugger.

    Nothing guards or undoes this call. The batch is unpickled, so use only files that you trust.

    Args:
        fn: The step function without its guard, a `LightningModule`, or under `watch` the model.
        failure: A `TrainingHalted`, an `Incident`, the path of a saved batch, or a `dirpath` for
            the last batch that was saved there.
        model: If given, it is first loaded with the weights of the halt's checkpoint.

    Returns:
        What `fn`, or the module's `training_step`, returns.

    Raises:
        ValueError: No batch was saved, or `model` is given and there is no halt's checkpoint.

    Example:
        >>> import torch
        >>> from lastgood.torch import Guard, rerun
        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def train_step(batch):
        ...     loss = model(batch.log()).mean()  # set a breakpoint here
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.item()
        >>> with Guard("runs/a", model, optimizer) as guard:
        ...     _ = guard.wrap(train_step)(-torch.ones(2, 1))
        >>> rerun(train_step, "runs/a")
        nan
    """
    content, checkpoint = failed_batch.read(failure)
    saved = torch.load(io.BytesIO(content), weights_only=False)
    if model is not None:
        _load_weights(model, checkpoint)
    batch = saved["batch"]
    with ExitStack() as context:
        if "autocast" in saved:
            device_type, dtype = saved["autocast"]
            context.enter_context(torch.autocast(device_type, getattr(torch, dtype)))
        rng.restore(saved["rng"], _device_of(batch))
        if hasattr(fn, "training_step"):
            return _training_step(fn, batch, saved.get("batch_idx", 0))
        if isinstance(batch, dict) and batch.keys() == {"args", "kwargs"}:
            return fn(*batch["args"], **batch["kwargs"])
        return fn(batch)


class _LossFunction:
    """A call to a loss function, with the backward pass that `diagnose` adds to it."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._fn = fn
        self._single = len(args) == 1 and not kwargs
        self.batch = TorchBatch([args[0] if self._single else {"args": args, "kwargs": kwargs}])
        owners = (getattr(fn, "__self__", fn), *args, *kwargs.values())
        self._given_modules = [owner for owner in owners if isinstance(owner, nn.Module)]
        self._effects = UndoSideEffects()
        self._device = _device_of(self.batch.micro_batches)
        self._rng_state = rng.capture(self._device)

    def failed_phase(self) -> Phase | None:
        """Runs it for the first time, which also shows the modules that it calls."""
        check = ExactCheck(FiniteChecker()).check
        try:
            with torch.compiler.set_stance("force_eager"), self._undone():
                losses = self._run(0, self.batch.copy({}).micro_batches[0])
                if check(("loss", loss) for loss in losses).suspects:
                    return "forward"
                bad = check(("gradient", gradient) for gradient in self._backward(losses)).suspects
                return "backward" if bad else None
        finally:
            rng.restore(self._rng_state, self._device)

    def replay(self, phase: Phase, error: raised.ErrorSite | None = None) -> TorchReplay:
        state = TrainingState(self._outermost_modules(), [])
        script = ReplayScript(
            self._run,
            [self._rng_state],
            self._device,
            loss_in=lambda position, losses: losses,
            quiet=self._undone,
            differentiate=self._backward,
        )
        failed = FailedStep(state, self.batch, phase, 0, False, error, may_bypass=False)
        return TorchReplay(failed, script, FiniteChecker(), "device", False, False)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), torch.enable_grad(), self._effects:
            for module in self._given_modules:
                self._effects.save_module(module)
            yield

    def _run(self, position: int, batch: Any) -> list[Tensor]:
        return _losses_in(
            self._fn(batch) if self._single else self._fn(*batch["args"], **batch["kwargs"])
        )

    def _backward(self, losses: list[Tensor]) -> list[Tensor]:
        leaves = self._effects.leaves.values()
        roots = [loss for loss in losses if loss.requires_grad]
        # A function that has made its own backward pass has no graph left.
        if roots and all(leaf.grad is None for leaf in leaves):
            # The graph may go on into tensors that the caller made, and still needs.
            torch.autograd.backward(roots, list(map(torch.ones_like, roots)), retain_graph=True)
        return [leaf.grad for leaf in leaves if leaf.grad is not None]

    def _outermost_modules(self) -> dict[str, nn.Module]:
        """By the prefix of their paths, which is the class's name only if there are several."""
        met = list(dict.fromkeys([*self._given_modules, *self._effects.modules.values()]))
        inner = {id(m) for module in met for m in module.modules() if m is not module}
        roots = [module for module in met if id(module) not in inner]
        weighted = [module for module in roots if next(module.parameters(), None) is not None]
        if len(weighted) == 1:
            return {"": weighted[0]}
        names = [type(module).__name__ for module in roots]
        return {
            name if names.count(name) == 1 else f"{name}{position}": module
            for position, (name, module) in enumerate(zip(names, roots, strict=True))
        }


def _losses_in(result: Any) -> list[Tensor]:
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    found = tree.leaves(result if named is None else named, _is_number, plain_objects=False)
    tensors = [torch.tensor(leaf) if isinstance(leaf, float) else leaf for _, leaf in found]
    if not tensors:
        raise TypeError(f"`diagnose` needs a function that returns its loss, not {result!r:.80}.")
    return [tensor for tensor in tensors if tensor.numel() == 1 and tensor.requires_grad][
        :1
    ] or tensors


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)


def _device_of(batch: object) -> torch.device:
    devices = (tensor.device for _, tensor in tree.leaves(batch, tree.is_tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _load_weights(model: nn.Module, checkpoint: str | None) -> None:
    if checkpoint is None:
        raise ValueError("`model=` needs a halt that left a checkpoint, or that halt's `dirpath`.")
    folder, _, name = checkpoint.rpartition("/")
    stored = torch.load(io.BytesIO(runs.locate(folder).read(name)), "cpu", weights_only=False)
    _compat.unwrap_model(model).load_state_dict(stored.get("model") or stored["state_dict"])


def _training_step(module: Any, batch: object, index: int) -> Any:
    """Outside of `fit`, `self.log` would raise."""
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    module.log = lambda *args, **kwargs: None
    try:
        return module.training_step(batch, index) if takes_index else module.training_step(batch)
    finally:
        del module.log
