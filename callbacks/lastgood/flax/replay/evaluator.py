"""Evaluates a jaxpr one primitive at a time: through calls, loops, branches and `shard_map`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.provenance import Array, Labels
from lastgood.flax import _compat, pytree
from lastgood.flax._compat import AnyJaxpr, ScanLoop, ShardMap, WhileLoop
from lastgood.flax.leaves import Leaf, is_key, to_numpy
from lastgood.flax.replay.locations import Scope

V = TypeVar("V")

# Runs one equation's primitive on some operands.
Bind = Callable[[Sequence[Any]], list[Any]]


class LabelledValue(NamedTuple):
    """An array, and the causes of its bad elements."""

    array: Leaf
    labels: Labels | None = None


PerDevice = list[LabelledValue]


class _ControlFlow(ABC, Generic[V]):
    """Follows a jaxpr's structure, for values of any kind."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    def run(self, body: AnyJaxpr, arguments: Sequence[V], scope: Scope) -> list[V]:
        jaxpr, constants = _compat.open_jaxpr(body)
        values = dict(zip(jaxpr.constvars, map(self._constant, constants), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Var | Literal) -> V:
            return self._constant(_value_of(atom)) if isinstance(atom, Literal) else values[atom]

        last_use: dict[int, JaxprEqn | None] = {
            id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars
        }
        last_use.update(dict.fromkeys(map(id, jaxpr.outvars)))
        # One with no results is there for its effect, such as a print, which must not repeat.
        for equation in (eqn for eqn in jaxpr.eqns if eqn.outvars):
            self.budget.check()
            results = self.evaluate(equation, [read(atom) for atom in equation.invars], scope)
            values.update(zip(equation.outvars, results, strict=True))
            self.observe(jaxpr, equation, results)
            for atom in equation.invars:
                if not isinstance(atom, Literal) and last_use[id(atom)] is equation:
                    values.pop(atom, None)
        return [read(atom) for atom in jaxpr.outvars]

    def evaluate(self, equation: JaxprEqn, inputs: list[V], scope: Scope) -> list[V]:
        if (body := _compat.called_body(equation)) is not None:
            return self.run(body, inputs, scope.inside(equation))
        if branches := _compat.cond_branches(equation):
            branch = branches[int(self._read(inputs[0]))]
            return self.run(branch, inputs[1:], scope.inside(equation))
        if while_loop := _compat.as_while(equation, inputs):
            return self._while(equation, while_loop, scope)
        if (scan_loop := _compat.as_scan(equation, inputs)) and scan_loop.indices:
            return self._scan(equation, scan_loop, scope)
        return self._primitive(equation, inputs, scope)

    def observe(self, jaxpr: Jaxpr, equation: JaxprEqn, results: list[V]) -> None:
        """Called with the results of each equation."""

    @abstractmethod
    def _primitive(self, equation: JaxprEqn, inputs: list[V], scope: Scope) -> list[V]: ...

    @abstractmethod
    def _constant(self, array: Leaf) -> V: ...

    @abstractmethod
    def _read(self, value: V) -> Array:
        """A test's result, on the host."""

    @abstractmethod
    def _each(self, change: Callable[..., LabelledValue], *values: V) -> V:
        """Applies a function of labelled values."""

    def _while(self, equation: JaxprEqn, loop: WhileLoop, scope: Scope) -> list[V]:
        carry = loop.carry
        iteration = 0
        while True:
            inner = scope.inside(equation, iteration)
            going = self.run(loop.test, loop.test_constants + carry, inner)[0]
            if not self._read(going).any():
                return carry
            new = self.run(loop.body, loop.body_constants + carry, inner)
            if _compat.is_batched(loop):
                new = [self._each(_chosen, going, *pair) for pair in zip(new, carry, strict=True)]
            carry = new
            iteration += 1

    def _scan(self, equation: JaxprEqn, loop: ScanLoop, scope: Scope) -> list[V]:
        carry = loop.carry
        outputs = {}
        for index in loop.indices:
            row = [self._each(partial(_row, index), value) for value in loop.scanned]
            results = self.run(
                loop.body, loop.constants + carry + row, scope.inside(equation, index)
            )
            carry, outputs[index] = results[: len(carry)], results[len(carry) :]
        columns = zip(*(outputs[index] for index in sorted(outputs)), strict=True)
        return carry + [self._each(_stacked, *column) for column in columns]


class Evaluator(_ControlFlow[LabelledValue]):
    """Gives each primitive to `compute`, which a subclass uses to watch it or to change it.

    Attributes:
        pmap_shapes: Those of the arrays that a `pmap` has split over its devices.
    """

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self.pmap_shapes: set[tuple[int, ...]] = set()

    def compute(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope, bind: Bind
    ) -> list[LabelledValue]:
        return list(map(LabelledValue, bind([value.array for value in inputs])))

    def _primitive(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        mapped = _compat.as_shard_map(equation)
        if mapped:
            self.pmap_shapes.update(
                np.shape(inputs[i].array) for i in _compat.pmap_operands(mapped)
            )
            try:
                return _Lockstep(self, mapped).run_mapped(inputs, scope.inside(equation))
            except (NotImplementedError, TypeError, NameError):
                pass  # it holds something that runs only on a mesh, and counts as one operation
        on_one_device = any(map(_compat.as_shard_map, scope.equations))
        bind = _compat.bind_on_one_device if on_one_device else _compat.bind
        return self.compute(equation, inputs, scope, partial(bind, equation))

    def _constant(self, array: Leaf) -> LabelledValue:
        return LabelledValue(array)

    def _read(self, value: LabelledValue) -> Array:
        return to_numpy(value.array)

    def _each(self, change: Callable[..., LabelledValue], *values: LabelledValue) -> LabelledValue:
        return change(*values)


def _value_of(literal: Literal) -> Any:
    """One that keeps its mesh would leave that in JAX's caches, for a replay on another to meet."""
    has_mesh = _compat.is_on_a_mesh(literal.val)
    return np.asarray(literal.val, jax.typeof(literal.val).dtype) if has_mesh else literal.val


class _Lockstep(_ControlFlow[PerDevice]):
    """Runs the body of a `shard_map` for each device in turn, and its collectives under `vmap`."""

    def __init__(self, single: Evaluator, mapped: ShardMap) -> None:
        super().__init__(single.budget)
        self._single = single
        self._mapped = mapped
        self._sizes = {axis: mapped.mesh.shape[axis] for axis in mapped.axes}
        places = np.ndindex(*self._sizes.values())
        self._devices = [dict(zip(mapped.axes, place, strict=True)) for place in places]

    def run_mapped(self, inputs: list[LabelledValue], scope: Scope) -> list[LabelledValue]:
        mapped = self._mapped
        with _compat.without_mesh():
            shards = list(map(self._split, inputs, mapped.in_specs))
            results = self.run(mapped.body, shards, scope)
        return list(map(self._joined, results, mapped.out_specs))

    def evaluate(
        self, equation: JaxprEqn, inputs: list[PerDevice], scope: Scope
    ) -> list[PerDevice]:
        """Only where the devices meet must they take the same path."""
        if any(map(_compat.is_collective, (equation, *_compat.inner_equations(equation)))):
            return super().evaluate(equation, inputs, scope)
        devices = range(len(self._devices))
        results = [self._single.evaluate(equation, [v[d] for v in inputs], scope) for d in devices]
        return list(map(list, zip(*results, strict=True)))

    def observe(self, jaxpr: Jaxpr, equation: JaxprEqn, results: list[PerDevice]) -> None:
        for own in zip(*results, strict=True):
            self._single.observe(jaxpr, equation, list(own))

    def _primitive(
        self, equation: JaxprEqn, inputs: list[PerDevice], scope: Scope
    ) -> list[PerDevice]:
        grid = tuple(self._sizes.values())

        def bind(arrays: Sequence[Any]) -> list[Any]:
            run: Any = partial(_compat.bind_on_one_device, equation)
            for axis in reversed(self._sizes):
                run = jax.vmap(run, axis_name=axis, axis_size=self._sizes[axis])
            results = run([jnp.reshape(array, grid + array.shape[1:]) for array in arrays])
            return [r.reshape(len(self._devices), *r.shape[len(grid) :]) for r in results]

        stacked = [_stacked(*value) for value in inputs]
        results = self._single.compute(equation, stacked, scope, bind)
        return [[_row(d, result) for d in range(len(self._devices))] for result in results]

    def _constant(self, array: Leaf) -> PerDevice:
        return [LabelledValue(array)] * len(self._devices)

    def _read(self, value: PerDevice) -> Array:
        return np.max([to_numpy(own.array) for own in value], axis=0)

    def _each(self, change: Callable[..., LabelledValue], *values: PerDevice) -> PerDevice:
        return [change(*own) for own in zip(*values, strict=True)]

    def _split(self, value: LabelledValue, spec: PartitionSpec) -> PerDevice:
        whole = _host(value.array)
        counts = self._counts(spec)
        block = [size // count for size, count in zip(whole.shape, counts, strict=False)]
        shards = []
        for device in self._devices:
            region = self._region(device, spec, block)
            labels = value.labels[region] if isinstance(value.labels, np.ndarray) else value.labels
            shards.append(LabelledValue(_like(value.array, whole[region]), labels))
        return shards

    def _joined(self, shards: PerDevice, spec: PartitionSpec) -> LabelledValue:
        """Of a result that is not split on some axis, the first device's part counts."""
        first = shards[0].array
        parts = [_host(shard.array) for shard in shards]
        counts = self._counts(spec)
        block = parts[0].shape[: len(counts)]
        shape = (*np.multiply(block, counts).astype(int), *parts[0].shape[len(counts) :])
        whole = np.empty(shape, parts[0].dtype)
        labelled = any(shard.labels is not None for shard in shards)
        labels = np.full(shape, -1, np.int32) if labelled else None
        for device, shard, part in reversed(list(zip(self._devices, shards, parts, strict=True))):
            region = self._region(device, spec, block)
            whole[region] = part
            if labels is not None:
                labels[region] = _all_labels(shard)
        mesh = self._mapped.mesh
        if not isinstance(mesh, Mesh):
            mesh = _compat.current_mesh()
        if is_key(first) or mesh.empty:
            return LabelledValue(_like(first, whole), labels)
        sharding = NamedSharding(mesh, spec)
        array = jax.make_array_from_callback(shape, sharding, lambda at: np.asarray(whole[at]))
        return LabelledValue(array, labels)

    def _axes(self, entry: Any) -> list[Hashable]:
        return [a for a in (entry if isinstance(entry, tuple) else [entry]) if a in self._sizes]

    def _counts(self, spec: PartitionSpec) -> list[int]:
        return [math.prod(self._sizes[axis] for axis in self._axes(entry)) for entry in spec]

    def _region(
        self, device: dict[Hashable, int], spec: PartitionSpec, block: Sequence[int]
    ) -> tuple[Any, ...]:
        slices = []
        for entry, size in zip(spec, block, strict=False):
            position = 0
            for axis in self._axes(entry):
                position = position * self._sizes[axis] + device[axis]
            slices.append(slice(position * size, (position + 1) * size))
        return (*slices, ...)


def traced(run: Callable[[], Any]) -> tuple[ClosedJaxpr, Callable[[Sequence[Leaf]], Any]]:
    """The jaxpr of a function's arrays, and what makes the function's result of their values."""
    parts: list[Any] = []

    def arrays() -> Any:
        parts[:] = pytree.partition(run())
        return parts[0]

    return jax.make_jaxpr(arrays)(), parts[1]


def _host(array: Leaf) -> Array:
    return to_numpy(jax.random.key_data(array) if is_key(array) else array)


def _like(original: Leaf, values: Array) -> jax.Array:
    """The inverse of `_host`."""
    if is_key(original):
        return jax.random.wrap_key_data(jnp.asarray(values), impl=jax.random.key_impl(original))
    return jnp.asarray(values)


def _all_labels(value: LabelledValue) -> Array:
    labels = np.int32(-1) if value.labels is None else np.asarray(value.labels, np.int32)
    return np.broadcast_to(labels, np.shape(value.array))


def _row(index: int, value: LabelledValue) -> LabelledValue:
    labels = value.labels[index, ...] if isinstance(value.labels, np.ndarray) else value.labels
    return LabelledValue(jax.lax.dynamic_index_in_dim(value.array, index, keepdims=False), labels)


def _stacked(*rows: LabelledValue) -> LabelledValue:
    # Through the host where that can be done: a stack of many arrays takes long to compile.
    arrays = [row.array for row in rows]
    keys = jnp.issubdtype(jax.typeof(arrays[0]).dtype, jax.dtypes.extended)
    array = jnp.stack(arrays) if keys else jnp.asarray(np.stack(arrays))
    if all(row.labels is None for row in rows):
        return LabelledValue(array)
    return LabelledValue(array, np.stack(list(map(_all_labels, rows))))


def _chosen(going: LabelledValue, new: LabelledValue, old: LabelledValue) -> LabelledValue:
    """Under `vmap` each row of a loop stops by itself, and keeps its last value."""
    rows = to_numpy(going.array)
    mask = rows.reshape(rows.shape + (1,) * (jnp.ndim(new.array) - rows.ndim))
    array = jnp.where(mask, new.array, old.array)
    if new.labels is None and old.labels is None:
        return LabelledValue(array)
    return LabelledValue(array, np.where(mask, _all_labels(new), _all_labels(old)))
