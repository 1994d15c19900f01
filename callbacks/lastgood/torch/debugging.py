"""`diagnose` and `rerun`: a diagnosis with no guard, and a saved failing step run again."""

import inspect
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lastgood.core.errors import CannotRerun
from lastgood.core.incident import Origin, Phase
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis import examination, raised
from lastgood.storage import failed_batch
from lastgood.storage.failed_batch import FailureSource
from lastgood.torch import _compat, rng, tree
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.loop.wrapped import as_one_batch
from lastgood.torch.replay import error_evidence, finite_values, halted
from lastgood.torch.replay.runner import FailedStep, TorchReplay
from lastgood.torch.replay.side_effects import UndoSideEffects
from lastgood.torch.state import TrainingState
from lastgood.torch.window import Observer, RecordedCall, TorchWindow


def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Origin | None:
    """Finds where a NaN or Inf in a function's loss, or in that loss's gradients, is made.

    It needs no guard. `fn` is run several times, always from the present random state. Weights,
    buffers, `.grad`, Python state and the random streams are left as they were.

    Args:
        fn: Returns the loss: alone, under the name "loss", or as its first scalar that has a
            gradient. With none of those, every tensor that it returns is checked.
        *args, **kwargs: Its arguments. Rows are looked for among their tensors.

    Returns:
        The origin, which prints as a halt's account does. None if all is finite.

    Raises:
        ValueError: `fn` draws from an iterator, and so cannot be run twice.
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
    window = _FunctionWindow(fn, args, kwargs)
    try:
        phase = window.failed_phase()
    except CannotRerun as why:
        raise ValueError(f"`diagnose` has to call its function several times, but {why}.") from None
    except Exception as error:
        failed = FailedStep(window, "forward", error=raised.site_of(error))
        is_suspect = error_evidence.is_worth_testing(error, bool(window.batch.nonfinite()))
        with suppress(CannotRerun):
            if is_suspect and finite_values.run_finite(failed, to_the_end=True):
                return examination.find_origin(TorchReplay(failed), window.batch)
        raise
    return phase and examination.find_origin(TorchReplay(FailedStep(window, phase)), window.batch)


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
        ValueError: No batch was saved, or `model` is given and the halt left no checkpoint for it.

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
        if checkpoint is None:
            raise ValueError(
                "`model=` needs a halt that left a checkpoint, or that halt's `dirpath`."
            )
        halted.load_weights(_compat.unwrap_model(model), checkpoint)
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


class _FirstRun(Observer):
    """Finds out where a function fails, if it does."""

    def __init__(self, window: "_FunctionWindow") -> None:
        self.phase: Phase | None = None
        self._window = window

    def on_result(self, position: int, losses: list[Tensor]) -> None:
        check = self._window.inventory.check.exact.check
        if check(("loss", loss) for loss in losses).suspects:
            self.phase = "forward"
        elif check(("gradient", g) for g in self._window.differentiate(losses)).suspects:
            self.phase = "backward"


class _FunctionWindow(TorchWindow):
    """A call to a loss function that has never been made, with a backward pass after it."""

    makes_backward_pass = False

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._state = TrainingState({}, [])
        super().__init__(
            TorchInventory(lambda: self._state, FiniteChecker()), _device_of((args, kwargs))
        )
        given = [getattr(fn, "__self__", fn), *args, *kwargs.values()]
        self._given_modules = [owner for owner in given if isinstance(owner, nn.Module)]
        self._effects = UndoSideEffects()
        call, batch = as_one_batch(fn, args, kwargs)

        def run(batch: Any) -> list[Tensor]:
            return _losses_in(call(batch))

        roots = [("fn", fn), *((type(value).__name__, value) for value in given[1:])]
        self.record(RecordedCall(run, batch, None, roots.copy, find_loss=list))

    def failed_phase(self) -> Phase | None:
        """Runs it for the first time, which also shows the modules that it calls."""
        first = _FirstRun(self)
        try:
            self.rerun(first)
        finally:
            self._state = TrainingState(self._outermost_modules(), [])
        return first.phase

    @contextmanager
    def quiet(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), torch.enable_grad(), self._effects:
            yield

    def differentiate(self, losses: list[Tensor]) -> list[Tensor]:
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
    scalars = [tensor for tensor in tensors if tensor.numel() == 1 and tensor.requires_grad]
    return scalars[:1] or tensors


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)


def _device_of(batch: object) -> torch.device:
    devices = (tensor.device for _, tensor in tree.leaves(batch, tree.is_tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _training_step(module: Any, batch: object, index: int) -> Any:
    """Outside of `fit`, `self.log` would raise."""
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    module.log = lambda *args, **kwargs: None
    try:
        return module.training_step(batch, index) if takes_index else module.training_step(batch)
    finally:
        del module.log
