"""The public guard for Flax, and for any JAX loop."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from lastgood.core.loss_argument import Default, Loss
from lastgood.core.options import OnIncident, validate_options
from lastgood.core.policy import Policy
from lastgood.flax import nnx_state, pytree
from lastgood.flax.arguments import StepSignature
from lastgood.flax.extra import Extra
from lastgood.flax.growth import add_variables
from lastgood.flax.inventory import digest, step_count
from lastgood.flax.judge import JaxJudge
from lastgood.flax.late import LateStep
from lastgood.flax.protect import protect
from lastgood.flax.roles import Params, validate_step_options
from lastgood.flax.scan import ScanRunner
from lastgood.flax.step import WrappedStep
from lastgood.runtime.guarded_method import in_place_of
from lastgood.runtime.loop_guard import LoopGuard
from lastgood.storage import runs

P = ParamSpec("P")
T = TypeVar("T")


class Guard(LoopGuard):
    """Checks every step of a JAX training loop, and keeps its last finite state in Orbax.

    Args:
        dirpath: The folder for checkpoints and the incident journal.
        extra: Iterators, host generators and dicts of counters by name, saved and resumed too.
        policy: When to skip, roll back and halt: a `Policy`, or a mapping of its arguments.
        diagnose: Whether an incident may be traced to its origin.
        ignore: `fnmatch` patterns for tensors that may hold NaN or Inf.
        every_n_train_steps: Attempts between checkpoints. None: timed to cost under about 1% of
            the run. 0: no periodic ones.
        keep: How many checkpoints stay, besides the newest confirmed one.
        on_incident: Called with each `Incident` once it is journaled.
        low_memory: Keep no second copy of the state on the device, at a cost when a step fails.
        late: Read each verdict during the next step, so that the device never waits for the host.

    Raises:
        FolderInUse: Another live run holds `dirpath`.
        TypeError, ValueError: An argument is wrong. The message names it.

    Example:
        >>> import jax, jax.numpy as jnp, optax
        >>> from lastgood.flax import Guard, TrainState
        >>> params = {"w": jnp.ones(4)}
        >>> state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))
        >>> @jax.jit
        ... def train_step(state, batch):
        ...     loss, grads = jax.value_and_grad(lambda p: jnp.mean(batch @ p["w"]))(state.params)
        ...     return state.apply_gradients(grads=grads), loss
        >>> batches = jnp.ones((3, 8, 4)).at[1].set(jnp.nan)
        >>> with Guard("runs/a") as guard:
        ...     state = guard.restore(state)
        ...     step = guard.wrap(train_step)
        ...     for _, batch in guard.steps(batches):
        ...         state, loss = step(state, batch)
        >>> guard.step, int(state.step)
        (3, 2)

        The methods' examples go on from here, with a new guard:

        >>> guard = Guard("runs/b")
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        *,
        extra: Mapping[str, Any] | None = None,
        policy: Policy | Mapping[str, Any] | None = None,
        diagnose: bool = True,
        ignore: Iterable[str] = (),
        every_n_train_steps: int | None = None,
        keep: int = 3,
        on_incident: OnIncident | None = None,
        low_memory: bool = False,
        late: bool = False,
    ) -> None:
        options = validate_options(
            policy, diagnose, ignore, every_n_train_steps, keep, on_incident, low_memory, late
        )
        with jax.transfer_guard("allow"):
            self._judge = JaxJudge(runs.locate(dirpath), options, Extra(extra))
        if late and (low_memory or self._judge.comm.world_size > 1):
            raise ValueError(
                "`late=True` works neither with `low_memory` nor in several processes."
            )
        self._step_kind = LateStep if late else WrappedStep
        self._scan_runner = ScanRunner(self._judge)
        super().__init__(self._judge.run, self._judge.cursor)
        self._run.directory.lock()

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count."""
        return self._run.state.step + bool(self._judge.pending)

    @jax.transfer_guard("allow")
    def restore(self, *states: Any) -> Any:
        """The newest checkpoint in the shape of `states`, or `states` unchanged on a first run.

        Several states come back as a tuple, and each wrapped step may take any of them. NNX objects
        are updated in place. On a first run, `step` goes on from the state's own. States from a
        newer save that `protect` has passed stay as they are, and the run goes on from there.

        Args:
            *states: Pytrees or NNX objects, whose shapes, types and shardings the result takes.

        Raises:
            RuntimeError: All of the run's checkpoints are damaged.
            ValueError: The run began with other leaves, or the state to start from holds NaN.

        Example:
            >>> with Guard("runs/a") as resumed:
            ...     state = resumed.restore(state)
            ...     resumed.step
            3
        """
        if not states:
            raise TypeError(
                "`restore` needs the state to fill, as in state = guard.restore(state)."
            )
        self._judge.catch_up()
        given = pytree.join(states)
        with self._resuming(lambda: digest(pytree.plain(given))) as source:
            self._judge.start(given, source)
        state = self._judge.state
        self._judge.unseen.start()
        if source:
            for path, node in state.objects.items():
                add_variables(node, pytree.at(state.tree(), path))
            state.fill_objects()
            return pytree.replace(state.tree(), state.objects)
        done = 0 if self.step else step_count(state.layout.names, state.leaves)
        if done:
            self._run.state.step += done
            self._judge.comm.warn("The state is at step %d, so the guard counts from there.", done)
        return given

    def wrap(
        self,
        fn: Callable[P, T],
        state_argnums: int | Sequence[int] = 0,
        state_outnums: int | Sequence[int] = 0,
        *,
        loss: Loss = Default.FIND,
        params: Params = None,
        advance: str | Iterable[str] = (),
    ) -> Callable[P, T]:
        """`fn`, guarded. A rejected call returns the old state, with its real loss or metrics.

        Args:
            fn: The training step, compiled or not.
            state_argnums: The arguments that hold the state. NNX objects are found unaided.
            state_outnums: Where they are among the results. By default they come first.
            loss: A key, a position among the results, or a function of the results that are not
                state. None if there is no loss.
            params: Which leaves are weights, for the back-off: patterns, or a function that picks
                them from the state.
            advance: Patterns for leaves that, like random keys, move on after a rejected step.

        Returns:
            A function with `fn`'s arguments and results. It raises `TrainingHalted` at a halt.
            Its first calls raise `ValueError` or `OSError` if the run could not be resumed.

        Raises:
            TypeError: `fn` is not a function, or a keyword is none of those forms.

        Example:
            >>> state, loss = guard.wrap(train_step)(state, batches[1])
            >>> float(loss), guard.last_incident.action
            (nan, 'skip')
        """
        if not callable(fn):
            raise TypeError(f"`wrap` takes the training step, a function, not {fn!r}.")
        restored = self._judge.state.objects.values()
        signature = StepSignature(fn, state_argnums, state_outnums, restored)
        options = validate_step_options(loss, params, advance)
        step = self._step_kind(fn, signature, options, self._judge)

        # Not `updated`: a jitted function's attributes, such as `lower`, would get round the guard.
        @functools.wraps(fn, updated=())
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            self._require_open()
            result: T = step(args, kwargs)
            return result

        return in_place_of(fn, guarded)

    @jax.transfer_guard("allow")
    def scan(
        self,
        fn: Callable[[T, Any], tuple[T, Any]],
        init: T,
        xs: Any = None,
        length: int | None = None,
        *,
        loss: Loss = Default.FIND,
        params: Params = None,
        advance: str | Iterable[str] = (),
    ) -> tuple[T, Any]:
        """`lax.scan` with each step guarded, for a training loop that is compiled whole.

        Args:
            fn: The training step, from the state and a slice of `xs` to the state and its outputs.
            init: The state.
            xs: What to scan over. All of it is run, so after a resume pass `xs[guard.step:]`.
            length: The number of steps, if there is no `xs`.
            loss: As in `wrap`.
            params: As in `wrap`.
            advance: As in `wrap`.

        Returns:
            The last state, and the stacked outputs.

        Raises:
            TrainingHalted: The run was halted. Its `outputs` has those of the steps so far.

        Example:
            >>> state, losses = guard.scan(train_step, state, batches)
            >>> jnp.isnan(losses).tolist()
            [False, True, False]
        """
        self._require_open()
        self._judge.catch_up()
        self._judge.loop_work.stop_deferring()
        self._judge.unseen.note_all_seen()
        return self._scan_runner.scan(
            fn, init, xs, length, validate_step_options(loss, params, advance)
        )

    def protect(self, saver: T) -> T:
        """Wraps a saver so that it never writes NaN or Inf.

        Args:
            saver: An Orbax manager or checkpointer, or a save function.

        Returns:
            The saver. Its saves return False if they were refused.

        Example:
            >>> import os, orbax.checkpoint as ocp
            >>> with guard.protect(ocp.CheckpointManager(os.path.abspath("saves"))) as manager:
            ...     manager.save(0, args=ocp.args.StandardSave({"weight": batches[1]}))
            False
        """
        protected: T = protect(saver, self._judge)
        return protected

    def _skip_pass(self, data: Iterable[Any], count: int | None) -> None:
        extra = self._judge.extra
        if not extra.has(data):
            super()._skip_pass(data, count)
            extra.rewind(but=[stream.owner for stream in extra.generators])

    def _batches(self, data: Iterable[T], start: int) -> Iterator[T]:
        extra = self._judge.extra
        drawn_again = None if extra.has(data) else super()._batches(data, start)
        if start:
            extra.rewind(but=[data])  # drawing passes and batches again may have used them
        return iter(data) if drawn_again is None else drawn_again

    def _follow(self, data: Iterable[T], batches: Iterator[T], start: int) -> Iterator[T]:
        extra = self._judge.extra
        return extra.holding_dicts(batches) if extra.dicts else batches

    @jax.transfer_guard("allow")
    def _close(self, error: BaseException | None) -> None:
        super()._close(error)
        nnx_state.forget()

    def _end_open_step(self, error: BaseException | None) -> bool:
        self._judge.catch_up()
        self._judge.unseen.finish()
        # A loop that exits by itself would do so again, at the same step, in every resume.
        self._judge.loop_work.end(is_interrupted=error is not None and not self._is_own_exit(error))
        return self._judge.state.intact

    def _save_last(self, reason: str, intact: bool) -> None:
        self._run.save_last(reason, intact, self._judge.loop_work.needs_last_save(reason == "end"))
