"""Finding the state and the loss, and what moves on after a rejected step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import lastgood
from lastgood.flax import Guard, checked
from tests.flax.support import (
    CHAINS,
    batches,
    jitted_step,
    line,
    line_step,
    linen_state,
    nnx_state,
    nnx_step,
    train,
    values,
)
from tests.support import actions, names, python, saved_steps

NAN = float("nan")


class Metrics(NamedTuple):
    accuracy: float
    loss: float


@pytest.mark.parametrize(
    ("others", "loss"),
    [
        (lambda x: (x,), ...),
        (lambda x: (jnp.full(3, x),), ...),
        (lambda x: ({"loss": x, "other": NAN},), ...),
        (lambda x: (Metrics(NAN, x),), ...),
        (lambda x: (x, {"other": NAN}), ...),
        (lambda x: ({"nll": x, "other": NAN},), "nll"),
        (lambda x: (NAN, x), 2),
        (lambda x: ({"a": {"b": x}},), lambda metrics: metrics["a"]["b"]),
    ],
)
def test_a_bad_loss_alone_rejects_a_step_and_is_returned(others, loss, tmp_path):
    with Guard(tmp_path) as guard:
        options = {} if loss is ... else {"loss": loss}
        step = guard.wrap(lambda s, x: (line_step(s, 1.0)[0], *others(x)), **options)
        state, *_ = step(line(), 0.5)
        assert guard.last_incident is None
        state, *rest = step(state, float("inf"))
    assert any(np.isinf(leaf).any() for leaf in jax.tree.leaves(rest))
    assert state["params"].tolist() == [2.0] * 3
    assert (guard.step, names(guard.last_incident)) == (2, ["loss"])


@pytest.mark.parametrize(
    ("step", "options", "keyword"),
    [
        (lambda s, x: (x, s), {}, "state_outnums"),
        (lambda s, x: None, {}, "state_outnums"),
        (lambda s, x: ({"params": s["params"][:1]}, x), {}, "state_outnums"),
        (lambda s, x: (s, x), {"state_outnums": 2}, "state_outnums"),
        (lambda s, x: (s, x), {"state_argnums": 2}, "state_argnums"),
        (lambda s, x: (s, x, x), {}, "loss="),
        (lambda s, x: (s, {"nll": x}), {}, "loss="),
        (lambda s, x: (s, {"nll": x}), {"loss": "mse"}, "loss="),
        (lambda s, x: (s, x), {"params": "weights"}, "params="),
        (lambda s, x: (s, x), {"advance": "counter"}, "advance="),
    ],
)
def test_a_step_that_does_not_fit_fails_at_once_and_names_the_keyword(
    step, options, keyword, tmp_path
):
    train(tmp_path, line(), line_step, [1.0])
    older = lastgood.latest(tmp_path)
    with Guard(tmp_path) as guard, pytest.raises((TypeError, ValueError), match=keyword):
        guard.wrap(step, **options)(line(), 1.0)
    assert lastgood.latest(tmp_path) == older


def test_a_second_state_under_one_guard_is_refused(tmp_path):
    with Guard(tmp_path) as guard:
        guard.wrap(line_step)(line(), 1.0)
        with pytest.raises(ValueError, match="keeps one state"):
            guard.wrap(jitted_step)(linen_state(), batches()[0])


@pytest.mark.parametrize(
    "trace",
    [
        lambda step: jax.jit(step)(line(), 1.0),
        lambda step: jax.lax.scan(step, line(), jnp.ones(2)),
        lambda step: jax.vmap(lambda x: step(line(), x))(jnp.ones(2)),
    ],
)
def test_a_wrapped_step_under_a_trace_points_to_scan(trace, tmp_path):
    with Guard(tmp_path) as guard, pytest.raises(TypeError, match=r"guard\.scan"):
        trace(guard.wrap(line_step))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wrap", "scan"])
@pytest.mark.parametrize(
    ("stream", "advance"),
    [
        (lambda: jax.random.key(0), ()),
        (lambda: jax.random.PRNGKey(0), ()),
        (lambda: jax.random.key(0, impl="rbg"), ()),
        (lambda: jnp.int32(0), "stream"),
    ],
)
def test_random_streams_move_on_after_a_rejected_step(stream, advance, form, tmp_path):
    def step(state, _):
        if advance:
            moved, key = state["stream"] + 1, jax.random.key(state["stream"])
        else:
            moved, key = jax.random.split(state["stream"])
        draw = jnp.where(jax.random.uniform(key) < 0.15, NAN, 1.0)
        return {"params": state["params"] + draw, "stream": moved}, draw

    end, draws = jax.lax.scan(step, line(0.0, stream=stream()), length=40)
    state = line(0.0, stream=stream())
    with Guard(tmp_path) as guard:
        if form == "scan":
            state, _ = guard.scan(step, state, length=40, advance=advance)
        else:
            guarded = guard.wrap(jax.jit(step), advance=advance)
            for _ in range(40):
                state, _ = guarded(state, None)
    bad = np.flatnonzero(np.isnan(draws))
    assert len(bad) > 0
    assert actions(tmp_path) == [(index, "skip") for index in bad]
    assert state["params"].tolist() == [40 - len(bad)] * 3
    assert values(state["stream"]) == values(end["stream"])


def test_nnx_streams_move_on_and_the_rest_stays(tmp_path):
    objects = nnx_state(dropout=0.5)
    rest = nnx.Not(nnx.RngState)
    with Guard(tmp_path) as guard:
        step = guard.wrap(nnx.jit(nnx_step))
        step(*objects, batches()[0])
        before = values(nnx.state(objects, rest))
        step(*objects, batches(bad=[1])[1])
    assert values(nnx.state(objects, rest)) == before
    assert objects[0].drop.rngs.count[...] == 2


def test_nnx_metrics_left_out_of_restore_are_kept_clean_too(tmp_path, said):
    for data in (batches(bad=[2])[:4], batches()):
        model, optimizer, metrics = nnx_state()
        with Guard(tmp_path) as guard:
            guard.restore(optimizer, model)
            step = guard.wrap(nnx.jit(nnx_step))
            for _, batch in guard.steps(data):
                step(model, optimizer, metrics, batch)
        assert np.isfinite(metrics.compute()["loss"])
    assert (optimizer.step[...], metrics.loss.count[...]) == (7, 4)
    assert len(said()) == 1


def test_an_exception_leaves_nnx_objects_as_they_were(tmp_path):
    def fails(*args):
        nnx_step(*args)
        raise KeyError

    objects = nnx_state()
    before = values(nnx.state(objects))
    with pytest.raises(KeyError), Guard(tmp_path) as guard:
        guard.wrap(fails)(*objects, batches()[0])
    assert values(nnx.state(objects)) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_checked_shows_a_bad_gradient_under_every_optimizer(name, tmp_path):
    plain, tx = CHAINS[name], checked(CHAINS[name])
    params = optax.LookaheadParams.init_synced(line()) if name == "lookahead" else line()

    def step(state, value, tx=tx):
        grads = {"params": jnp.array([0.5, value, 0.5])}
        updates, opt = tx.update(grads, state["opt"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, 0.0

    start = {"params": params, "opt": tx.init(params)}
    assert jax.tree.structure(start["opt"]) == jax.tree.structure(plain.init(params))
    state = train(tmp_path, start, step, [0.5, NAN, np.inf, -np.inf, 0.25])
    assert actions(tmp_path) == [(1, "skip"), (2, "skip"), (3, "skip")]
    assert values(state) == values(step(step(start, 0.5, plain)[0], 0.25, plain)[0])


def test_a_finite_gradient_that_overflows_adams_state_is_caught(tmp_path):
    tx = optax.adam(0.1)

    def step(state, value):
        updates, opt = tx.update(jnp.full(3, value), state["opt"])
        return {"params": state["params"] + updates, "opt": opt}, 0.0

    train(tmp_path, line(opt=tx.init(jnp.ones(3))), jax.jit(step), [1.0, 1e30, 1.0])
    assert [names(incident) for incident in lastgood.incidents(tmp_path)] == [["opt.0.nu"]]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_one_nan_in_a_large_array_is_found_and_huge_values_are_not(dtype, tmp_path):
    def step(state, value):
        return {"params": state["params"].at[7001].set(value)}, 0.0

    state = {"params": jnp.full(10_000, jnp.finfo(dtype).max, dtype)}
    train(tmp_path, state, jax.jit(step), [1.0, NAN])
    (incident,) = lastgood.incidents(tmp_path)
    (bad,) = incident.tensors
    assert (bad.shape, bad.dtype, bad.nan_count, bad.inf_count) == (
        (10_000,),
        dtype.dtype.name,
        1,
        0,
    )


def test_an_infinity_is_exempt_only_where_it_was_at_the_start(tmp_path):
    def step(state, mask):
        return state | {"mask": jnp.array(mask)}, 0.0

    inf = np.inf
    masks = [[-inf, 0.0], [-inf, -inf], [inf, 0.0], [NAN, 0.0], [1.0, 0.0]]
    train(tmp_path, line(mask=jnp.array(masks[0])), step, masks)
    assert actions(tmp_path) == [(1, "skip"), (2, "skip"), (3, "skip")]
    # A resume inherits the exemption, although the saved mask is finite, and does not renew it.
    train(tmp_path, line(mask=jnp.full(2, -inf)), step, masks + masks[:2])
    assert actions(tmp_path)[3:] == [(6, "skip")]


def test_nan_in_the_starting_state_is_refused_unless_ignored(tmp_path):
    state = line(cache={"a": jnp.full(2, NAN)})
    with pytest.raises(ValueError, match=r"cache\.a \(2 NaN\)"):
        train(tmp_path, state, line_step, [1.0])
    with Guard(tmp_path) as guard, pytest.raises(ValueError, match=r"cache\.a"):
        guard.wrap(line_step)(state, 1.0)
    assert train(tmp_path, state, line_step, [1.0], ignore="cache.*")["params"][0] == 2
    assert lastgood.latest(tmp_path)


def test_leaves_may_live_on_different_devices(tmp_path):
    first, second = jax.devices()[0], jax.devices("cpu")[1]
    state = {"params": jax.device_put(jnp.ones(3), first), "b": jax.device_put(jnp.ones(3), second)}
    state = train(tmp_path, state, lambda s, x: (s | {"b": s["b"] + x}, 0.0), [1.0, NAN, 1.0])
    assert state["b"].tolist() == [3.0] * 3


def test_a_mask_that_is_set_after_restore_is_part_of_the_starting_state(tmp_path):
    with Guard(tmp_path) as guard:
        state = guard.restore(line(mask=jnp.zeros(2))) | {"mask": jnp.array([0.0, -np.inf])}
        guard.wrap(line_step)(state, 1.0)
    assert (guard.last_incident, saved_steps(tmp_path)) == (None, [1])


@pytest.mark.slow
def test_the_optimizing_compiler_loses_no_bad_value(stock_compiler, tmp_path):
    code = """
        import itertools, sys, jax.numpy as jnp, numpy as np, lastgood, lastgood.flax

        def step(state, fault):
            name, place, value = fault
            values = np.array(state[name])
            values[place] = value
            return state | {name: jnp.asarray(values)}, 0.0

        kinds = itertools.product(["float32", "bfloat16", "float16", "complex64"], [3, 100_003])
        state = {f"{dtype}_{size}": jnp.asarray(np.ones(size), dtype) for dtype, size in kinds}
        with lastgood.flax.Guard(sys.argv[1], diagnose=False) as guard:
            guarded = guard.wrap(step, params="*")
            for name, place, value in itertools.product(state, [0, -1], [np.nan, np.inf, -np.inf]):
                state, _ = guarded(state, (name, place, value))
                assert [tensor.name for tensor in guard.last_incident.tensors] == [name]
                for _ in range(12):
                    state, _ = guarded(state, (name, place, 1.0))
    """
    python(code, tmp_path)
    assert [action for _, action in actions(tmp_path)] == ["skip"] * 48
