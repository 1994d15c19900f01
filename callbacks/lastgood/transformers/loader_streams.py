"""Takes a loader that draws random numbers back to where it was, for a resume within an epoch.

The Trainer starts the loader from a new process's random state. So a sampler such as
`group_by_length`'s would give another order, and a masked-LM collator other masks.
"""

import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Final

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import has_length

from lastgood.runtime.distributed import Communicator
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat as torch_compat
from lastgood.torch import digest, rng
from lastgood.torch.rng import RngState
from lastgood.transformers import _compat, weights

_CPU = torch.device("cpu")
_OTHER_STREAMS: Final = ("python", "numpy")  # beside PyTorch's, which every loader draws from
_REDRAWN = 2  # batches: one to start the loader, and one for that which Accelerate holds ready
_MAX_RELOAD_S = 60.0  # for workers to load an epoch's used batches again


class LoaderStreams:
    """Notes the random state ahead of an epoch's first draw, and ahead of each step's last."""

    def __init__(self, trainer: Trainer, comm: Communicator) -> None:
        self._trainer = trainer
        self._comm = comm
        self._patches = Patches()
        self._first: RngState | None = None
        self._by_step: dict[int, dict[str, RngState]] = {}  # for a checkpoint at that global step
        self._resume: tuple[Path, object] | None = None  # the checkpoint, and the Trainer's loader
        self._redrawn = 0  # how many of the used batches a resume draws again

    def close(self) -> None:
        self._patches.remove()
        self._resume = None

    def begin_epoch(self) -> None:
        self._first = None

    def noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """`batches`, for one step to draw from."""
        step = self._trainer.state.global_step
        self._by_step = {step: self._by_step.get(step, {})}
        before = rng.capture(_CPU)
        for batch in batches:
            self._first = self._first or before
            self._by_step[step + 1] = {"first": self._first, "last": before}
            yield batch
            before = rng.capture(_CPU)

    def write(self, folder: Path, rank: int, in_folder: RngState | None) -> None:
        """Leaves out each stream that is as the Trainer has written it, by default the live one."""
        known = rng.storable(in_folder or rng.capture(_CPU))
        own = []
        for name, state in self._by_step.get(self._trainer.state.global_step, {}).items():
            streams = rng.storable(known | state)
            differing = {key: streams[key] for key in _OTHER_STREAMS if streams[key] != known[key]}
            own.append([[name], {"torch": streams["torch"], **differing}])
        weights.write_own(folder, rank, own, "loader")

    def resume(self, checkpoint: Path, loader: Any, has_own: bool) -> None:
        """Call as training begins. `has_own` says that the checkpoint is from as many ranks."""
        trainer = self._trainer
        step = trainer.state.global_step
        own = weights.read_own(checkpoint, self._comm.rank, "loader") if has_own else []
        self._by_step = {step: {name: state for (name,), state in own}}
        self._resume = checkpoint, loader
        self._patches.wrap(_compat.TRAINER_MODULE, _compat.SKIP_BATCHES, self._around_skip)
        if has_length(loader) and step * trainer.args.gradient_accumulation_steps >= len(loader):
            _take_as_started(loader, step)
        for evaluated in _compat.kept_eval_loaders(trainer):
            _take_as_started(evaluated, step)

    def catch_up(self, batches: Iterator[Any]) -> bool:
        """Draws the used batches that the loader has not skipped. Says whether there were any."""
        resume, self._resume = self._resume, None
        if not (resume and self._redrawn):
            return False
        trainer = self._trainer
        _compat.load_random_state(trainer, resume[0])
        known = rng.capture(_CPU)
        states = {
            name: known | own for name, own in self._by_step[trainer.state.global_step].items()
        }
        self._by_step = {trainer.state.global_step: states}
        self._first = states["first"]
        for name, count in (("first", self._redrawn - 1), ("last", 1)):
            rng.restore(states[name], _CPU)
            for _ in islice(batches, count):
                pass
        _compat.load_random_state(trainer, resume[0])
        # The Trainer would do that after the next draw, and so take back what that has drawn.
        self._patches.wrap(trainer, _compat.LOAD_RANDOM_STATE, lambda *args: None)
        return True

    def _around_skip(self, skip: Callable[..., Any], loader: Any, used: int) -> Any:
        if not (self._resume and self._resume[1] is loader):
            return skip(loader, used)
        step = self._trainer.state.global_step
        needed = self._count_to_redraw(loader, used) if self._by_step[step] else 0
        self._redrawn = min(self._comm.all_gather(needed))  # a draw may be a collective
        if self._redrawn == used:
            return loader
        rest = skip(loader, used - self._redrawn)
        _compat.keep_epoch(loader, rest)
        _take_as_started(loader, step)
        return rest

    def _count_to_redraw(self, loader: Any, used: int) -> int:
        """All `used` batches if workers draw random numbers: nothing else leads to their state."""
        inner = torch_compat.unwrap_loader(loader)
        size = self._trainer.args.train_batch_size
        seconds = _time_of_random_batch(inner, size) if isinstance(inner, DataLoader) else None
        if seconds is None:
            return min(used, _REDRAWN)
        if used * seconds <= _MAX_RELOAD_S:
            return used
        self._comm.warn(
            "The rest of this epoch has its own order, but its workers draw other random numbers. "
            "To load the used batches again would take some %d minutes.",
            math.ceil(used * seconds / 60),
        )
        return min(used, _REDRAWN)


def _time_of_random_batch(loader: DataLoader[Any], size: int) -> float | None:
    """The seconds in which its workers give a batch, if two of the same samples differ."""
    dataset: Any = loader.dataset
    if not loader.num_workers or isinstance(dataset, IterableDataset):
        return None
    try:
        indices = range(len(dataset))
        trial = DataLoader(
            dataset,
            batch_sampler=[[*indices[:size]], [*indices[:size]], [*indices[-size:]]],
            num_workers=1,
            collate_fn=loader.collate_fn,
            timeout=_MAX_RELOAD_S,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),
        )
        batches, times = zip(*((batch, time.monotonic()) for batch in trial), strict=True)
    except Exception:
        return None  # it takes only the keys that its sampler gives
    if digest.of_state(batches[0]) == digest.of_state(batches[1]):
        return None
    return float(times[2] - times[1]) / loader.num_workers


def _take_as_started(loader: object, step: int) -> None:
    """Persistent workers draw their seed from the global state once, and have done so already."""
    inner = torch_compat.unwrap_loader(loader)
    if isinstance(inner, DataLoader) and inner.persistent_workers and inner.generator is None:
        inner.generator = torch.Generator().manual_seed((torch.initial_seed() + step) % 2**63)
