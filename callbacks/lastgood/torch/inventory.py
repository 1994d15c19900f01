"""`TorchInventory`: a PyTorch run's trained, carried and frozen entries, and their captures."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lastgood.core.stats import WeightNorm
from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.recovery import causes
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.report import text
from lastgood.runtime.capture import Capture, Entry
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.inventory import Inventory
from lastgood.runtime.walk import Roots
from lastgood.torch import _compat, derived, digest, raw, tree
from lastgood.torch.capture import entries
from lastgood.torch.capture.copies import CopyTarget
from lastgood.torch.capture.entries import Buffers, Metric, Nested, Weights
from lastgood.torch.capture.frozen import FrozenWeights, SteadyTensors
from lastgood.torch.capture.pinned import Transfer
from lastgood.torch.capture.room import Room, is_out_of_memory
from lastgood.torch.capture.snapshot_memory import SnapshotMemory
from lastgood.torch.checks import fused
from lastgood.torch.checks.fused import FusedCheck, Launched, Readings
from lastgood.torch.optimizers import impossible_moments, weights_of, with_inner
from lastgood.torch.state import SMALL_FROZEN, TensorIndex, TrainingState, nbytes
from lastgood.torch.tree import NamedTensor
from lastgood.torch.walk import TorchWalk

_FIRST_UPDATES = 2  # around which the loop is watched closely, for what else it writes to
_MAX_UNREAD_STEPS = 9  # of the optimizers' state
_MAX_FIRST_COPY = 2**28  # bytes of a state that is copied until an update has been seen
_MAX_CARRIED = 2**30  # bytes of large tensors that are carried, beyond the size of the trained

log = logging.getLogger("lastgood")


class MomentsRecord:
    """What is known of the optimizers' state, most of a run's bytes, with no read of it.

    A predictable optimizer's update on moderate values leaves its state finite. So the state is
    read only after another kind of update, or if something else has changed it. A change through
    `data` leaves no mark. The next update takes a NaN from it into the weights, which are always
    read, and an infinity that stays hidden is found by every tenth step's read.

    Attributes:
        largest: Its greatest norm, as last read.
        marks: As the last safe update left it.
        was_edited: It has been seen to change between two updates.
    """

    def __init__(self) -> None:
        self.was_edited = False
        self.forget()

    def forget(self) -> None:
        self.largest = math.inf
        self.unread_steps = 0
        self.marks: object = None

    def needs_read(self, values: Sequence[object]) -> bool:
        changed = self.marks != _compat.write_marks(values)
        self.was_edited |= changed and self.marks is not None
        return changed or self.unread_steps >= _MAX_UNREAD_STEPS


class StateSnapshot(NamedTuple):
    """All that a rollback rewinds. A probe takes the trained weights alone.

    Attributes:
        memory: What a save may share, unless the snapshot is on disk.
    """

    trained: Capture
    rest: Capture
    memory: SnapshotMemory | None


class TorchInventory(Inventory):
    """The `StateBackend` of every PyTorch front end.

    What is copied ahead of each step only grows: an entry that a step has changed behind the
    guard's back is carried from then on.

    Args:
        get_state: Is called at each use, since a run may gain modules and optimizers as it goes.
        folder: Where the one copy of the frozen weights goes. None for the temp folder.

    Attributes:
        low_memory: No copy is made that can be done without. It is set once `room` runs short.
        lacks_carried: There was no memory for this step's copy of what it carries.
        steady: The large tensors of which a step has no copy.
        updates: The healthy ones so far.
        clips: The loop writes to the gradients ahead of the update, as far as is known.
        doubts_updates: Every update is copied first, even one that is foreseen to be safe.
        carries_trained: The weights change outside of an update, so are copied as a step begins.
        has_been_bypassed: They have moved with no call to the guarded `optimizer.step`.
        held_state: Stands for `get_state` in a rerun, where that would come upon stand-ins.
    """

    def __init__(
        self,
        get_state: Callable[[], TrainingState],
        checker: FiniteChecker,
        folder: Path | None = None,
        low_memory: bool = False,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__()
        self.checker = checker
        self.check = FusedCheck(checker)
        self.low_memory = low_memory
        self.comm = comm or Communicator()
        self.several_ranks = self.comm.world_size > 1
        self.room = Room()
        self.lacks_carried = False
        self.updates = 0
        self.doubts_updates = False
        self.carries_trained = False
        self.has_been_bypassed = False
        self.clips = True
        self.moments = MomentsRecord()
        self.held_state: TrainingState | None = None
        self._get_state = get_state
        self._folder = folder
        self._transfers: list[Transfer] = []
        self._snapshot_outline: tuple[object, ...] = ()
        self.release()

    def release(self) -> None:
        self.forget_moving()
        self.steady = SteadyTensors()
        self._frozen = FrozenWeights(self._folder)
        self._index: TensorIndex | None = None

    def index(self) -> TensorIndex:
        state = self.held_state or self._get_state()
        index = self._index.refreshed(state) if self._index else TensorIndex(state)
        if index is not self._index:
            self._index = index
            self.check.forget_plans()
        return index

    def new_walk(self, roots: Roots, shared: set[int]) -> TorchWalk:
        index = self.index()
        state = index.state
        optimizers = with_inner(state.optimizers)
        helpers = ("optimizers", (*optimizers, *state.schedulers, *state.scalers))
        modules = [(name or "model", module) for name, module in state.modules.items()]
        guarded = {id(tensor) for _, tensor in index.all_tensors()}
        guarded.update(id(optimizer.state) for optimizer in optimizers)
        return TorchWalk([*roots, *modules, *state.extra.items(), helpers], shared, guarded)

    # What a step may change.

    @property
    def is_thorough(self) -> bool:
        """Whether this is one of the first steps, which show what the loop does."""
        return self.updates < _FIRST_UPDATES

    def copies_trained_early(self) -> bool:
        """Until an update has been seen, nothing shows that updates pass through the patch."""
        is_unproven = not self.updates and self.total_nbytes() <= _MAX_FIRST_COPY
        return not self.low_memory and (self.carries_trained or is_unproven)

    def doubt(self, carry_trained: bool) -> None:
        """Takes it that a veto is not enough to keep a bad step out of the trained entries."""
        is_new = not self.doubts_updates or (carry_trained and not self.carries_trained)
        if is_new and not self.low_memory:
            when = "step" if carry_trained else "update"
            log.info("From now on, the state is copied ahead of each %s.", when)
            self.doubts_updates = True
            self.carries_trained = carry_trained

    def do_without_copies(self) -> None:
        """Call on all ranks at one step, once any has no room."""
        if not self.low_memory:
            self.low_memory = True
            self.doubts_updates = self.carries_trained = False
            self.comm.warn(text.LOW_MEMORY, self.room.shortage or "another rank has no room")

    def capture_carried(self, index: TensorIndex, watches: bool = False) -> Capture:
        """All that a step may change outside of the optimizers.

        With `watches`, a step begins here for the tensors that are too large to copy.
        """
        self.lacks_carried = False
        attributes = self.copy_or_not(lambda to: [index.plain_attributes], "device")
        weights, large = index.frozen_weights(self.low_memory)
        large = large + index.plain_attributes.large
        budget = 0 if self.low_memory else _MAX_CARRIED + index.trained_nbytes
        if watches and (large or self.steady.is_watching):
            weights = weights + self.steady.begin_step(large, budget, self.is_thorough)
        place = self._place_for_carried(index, weights)
        return attributes + self.copy_or_not(partial(self._carried, index, weights), place)

    def carried(self, index: TensorIndex, to: CopyTarget) -> list[Entry]:
        """What `capture_carried` copies, but for the plain attributes."""
        weights, large = index.frozen_weights(self.low_memory)
        return self._carried(index, weights + self.steady.carried_among(large), to)

    def copy(self, entries: Callable[[CopyTarget], Sequence[Entry]], to: CopyTarget) -> Capture:
        """A capture of the entries that are made for `to`, or for the host if that has no room."""
        try:
            return Capture(entries(to))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        self.room.shortage = self.room.shortage or "a copy of the state has run out of memory"
        return Capture(entries("host"))

    def copy_or_not(
        self, entries: Callable[[CopyTarget], Sequence[Entry]], to: CopyTarget
    ) -> Capture:
        """`copy`, or an empty capture if the host has no room either."""
        try:
            return self.copy(entries, to)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        self.lacks_carried = True
        return Capture()

    def place_for_trained(self, optimizer: Optimizer) -> CopyTarget:
        def tensors() -> Iterator[Tensor]:
            state = (value for own in optimizer.state.values() for value in (own or {}).values())
            yield from (t for t in (*weights_of(optimizer), *state) if isinstance(t, Tensor))

        place = self.room.place_for(id(optimizer), self.updates, tensors)
        return "host" if self.low_memory else place

    def trained(self, to: CopyTarget) -> list[Entry]:
        return [entry for o in self.index().state.optimizers for entry in entries.trained(o, to)]

    def launch_weight_norms(self, index: TensorIndex) -> Launched:
        return self.check.launch("optimized", index.optimized, index.weights)

    def read_weight_norms(self, index: TensorIndex) -> Readings:
        return fused.read([self.launch_weight_norms(index)])[0]

    def launch_untrained(self, index: TensorIndex, with_base: bool) -> list[Launched]:
        small = [*index.buffer_values(), *index.beside_base]
        launched = [self.check.launch("untrained", small, index.untrained)]
        if with_base and index.base:
            launched.append(self.check.launch("base", index.base, index.weights))
        return launched

    def launch_moments(self, index: TensorIndex) -> Launched:
        return self.check.launch("moments", index.optimizer_state_values(), index.all_tensors)

    def allow_infinities(self, suspects: Sequence[Suspect]) -> None:
        if suspects:
            self.checker.allow_infinities(suspects)
            self.check.forget_plans()

    # The state as a whole.

    def fits_snapshots(self, index: TensorIndex) -> bool:
        return index.outline() == self._snapshot_outline

    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        index = self.index()
        self._snapshot_outline = index.outline()
        return _shapes(index)

    def suspects(self) -> list[Suspect]:
        index = self.index()
        launched = [self.launch_weight_norms(index), self.launch_moments(index)]
        readings = fused.read([*launched, *self.launch_untrained(index, with_base=True)])
        if all(reading.finite for reading in readings):
            return []
        found = self.check.exact.check(index.all_tensors()).suspects
        untrained = dict(index.untrained())
        masks = (s for s in found if s.name in untrained and self.checker.looks_deliberate(s))
        self.allow_infinities(list(masks))
        return found

    def weight_norms(self) -> list[WeightNorm]:
        index = self.index()
        return weight_norms(index, self.read_weight_norms(index))

    def rate(self) -> float | None:
        groups = (group for o in self.index().state.optimizers for group in o.param_groups)
        return max((float(group["lr"]) for group in groups if group.get("lr")), default=None)

    def defect(self) -> str | None:
        index = self.index()
        for optimizer in index.state.optimizers:
            for weight, state in optimizer.state.items():
                if count := impossible_moments(state or {}):
                    return causes.impossible_moments(f"{index.name_of(weight)}.exp_avg_sq", count)
        return None

    def nbytes(self) -> int:
        return self.total_nbytes() - self._frozen.nbytes(self.index())

    def total_nbytes(self) -> int:
        return sum(nbytes(tensor) for _, tensor in self.index().all_tensors())

    def digest(self) -> int:
        """That of the weights, the buffers and the optimizers' state."""
        named = dict(self.index().all_tensors())
        return digest.of_tensors(named[name] for name in sorted(named))

    def snapshot(self, file: SnapshotFile | None) -> StateSnapshot:
        index = self.index()
        state = index.state
        # Only guarded updates may write to what is copied beside the next step.
        is_steady = self.moments.marks and not (self.moments.was_edited or self.has_been_bypassed)
        memory = SnapshotMemory(index.optimizer_state_values() if is_steady else ())
        to = file or memory
        self.checker.note_live_shapes(_shapes(index))
        self.steady.note_digests(self._frozen.refresh(index))
        trained = {id(weight): weight for weight in index.trainable}
        elsewhere = trained.keys() | self._frozen.owner.keys()
        others = [named for named in index.weights() if id(named[1]) not in elsewhere]
        optimizers = with_inner(state.optimizers)
        schedulers = [
            s for s in state.schedulers if state.rewinds_schedule or derived.has_scores(s)
        ]
        rewinds_rates = state.rewinds_schedule or bool(schedulers)
        rest = [
            self._frozen,
            *_model_state(index, others, to),
            *(entries.moments(optimizer, to) for optimizer in optimizers),
            *(entries.state_dict(s, to) for s in schedulers),
            *(entries.group_options(o, to, rewinds_rates) for o in optimizers),
            *(entries.state_dict(own, to) for own in derived.averages(state, index.trainable)),
            *(entries.attribute(owner, name, to) for owner, name in derived.scores(state)),
            *(make(to) for make in state.rewound),
        ]
        weights = Capture([Weights(trained.values(), to)])
        snapshot = StateSnapshot(weights, Capture(rest), None if file else memory)
        self._transfers += memory.start()
        return snapshot

    def restore(self, snapshot: StateSnapshot) -> None:
        self.before_write()
        (snapshot.trained + snapshot.rest).restore()

    def before_write(self) -> None:
        """Call ahead of a write to the optimizers' state, which a snapshot may still be reading."""
        while self._transfers:
            self._transfers.pop().hold_device()

    def _place_for_carried(self, index: TensorIndex, weights: list[Tensor]) -> CopyTarget:
        """Buffers and a few weights stay on the device, where their copies need no wait."""
        averages = [getattr(owner, name) for owner, name in index.state.ema]
        if not (averages or (weights and sum(map(nbytes, weights)) > SMALL_FROZEN)):
            return "device"

        def tensors() -> list[Tensor]:
            states = [a.state_dict() if isinstance(a, nn.Module) else a for a in averages]
            return [*weights, *(tensor for _, tensor in tree.leaves(states, tree.is_tensor))]

        return self.room.place_for("carried", self.updates, tensors)

    def _carried(self, index: TensorIndex, weights: list[Tensor], to: CopyTarget) -> list[Entry]:
        state = index.state
        if not (weights or index.buffered or index.metrics or state.scalers or state.ema):
            return []
        unnamed = [("", weight) for weight in weights]
        return [*_model_state(index, unnamed, to), *(Metric("", m) for m in index.metrics)]


def weight_norms(
    index: TensorIndex, readings: Readings, gradients: Sequence[Readings] = ()
) -> list[WeightNorm]:
    """Those of the trained weights, from what `launch_weight_norms` has measured."""
    norms = readings.by_name()
    trained = dict(index.trained_weights())
    sizes = {name: size for own in gradients for name, size in own.by_name().items()}
    return [
        WeightNorm(name, w.dim(), norms[name], sizes.get(f"{name}.grad"))
        for name, w in trained.items()
        if name in norms
    ]


def _shapes(index: TensorIndex) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tuple(raw.shape_of(tensor))) for name, tensor in index.all_tensors()]


def _model_state(index: TensorIndex, named: list[NamedTensor], to: CopyTarget) -> list[Entry]:
    """Some weights, and all buffers, loss scalers and averages of the weights."""
    state = index.state
    attributes: list[tuple[Any, str]] = [
        (s, n) for s in state.scalers for n in _compat.SCALER_STATE
    ]
    weights = [weight for _, weight in named]
    modules = list(index.buffered)
    for owner, name in state.ema:
        average = getattr(owner, name)
        if isinstance(average, nn.Module):
            weights += average.parameters()
            modules += [(f"{path}.", m) for path, m in average.named_modules(prefix=name)]
        else:
            attributes.append((owner, name))
    names = [name for name, _ in named if name]
    nested: list[Nested] = [entries.attribute(owner, name, to) for owner, name in attributes]
    return [Weights(weights, to, names), Buffers(modules, to), *nested]
