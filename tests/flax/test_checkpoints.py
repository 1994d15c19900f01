"""`restore`, and what is on disk when a run ends in any way."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import lastgood
from lastgood.flax import Guard
from tests.flax.support import (
    batches,
    jitted_step,
    line,
    line_step,
    linen_state,
    linen_step,
    train,
    values,
)
from tests.support import flip_a_bit, python, saved_steps


def varied(fill):
    sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    return {
        "params": jax.device_put(jnp.full(4, fill, jnp.float32), sharding),
        "half": jnp.full(2, fill, jnp.bfloat16),
        "weak": jnp.asarray(fill),
        "key": jax.random.key(int(fill)),
        "rbg": jax.random.key(int(fill), impl="rbg"),
        "legacy": jax.random.PRNGKey(int(fill)),
        "numpy": np.full(2, fill),
        "int": int(fill),
        "float": fill,
        "none": None,
        "empty": jnp.zeros((0, 2)),
    }


def test_restore_gives_back_values_dtypes_keys_and_shardings(tmp_path):
    train(tmp_path, varied(3.0), lambda state, _: (state, 0.0), [None])
    with Guard(tmp_path) as guard:
        restored, saved = guard.restore(varied(7.0)), varied(3.0)
    assert values(restored) == values(saved)
    for name, leaf in saved.items():
        assert type(restored[name]) is type(leaf)
        if isinstance(leaf, jax.Array):
            assert jax.typeof(restored[name]) == jax.typeof(leaf)
            assert (restored[name].sharding, restored[name].committed) == (
                leaf.sharding,
                leaf.committed,
            )


def test_restore_fills_an_abstract_state_and_a_bare_array(tmp_path):
    train(tmp_path, jnp.zeros(3), lambda state, x: (state + x, x), [1.0, 2.0])
    with Guard(tmp_path) as guard:
        assert guard.restore(jax.eval_shape(lambda: jnp.zeros(3))).tolist() == [3.0] * 3


def test_a_first_run_gets_its_own_state_back(tmp_path):
    state = line()
    with Guard(tmp_path) as guard:
        assert guard.restore(state) is state
    assert lastgood.latest(tmp_path) is None


def test_neither_a_resume_nor_a_rollback_compiles_the_step_again(tmp_path):
    step, state, data = jax.jit(lambda *args: linen_step(*args)), linen_state(), batches()
    train(tmp_path, state, step, data[:3])
    compiled = step._cache_size()
    data[4] = data[4][0], data[4][1] * 1e30
    train(tmp_path, state, step, data, policy=lastgood.Policy(max_skips=0), diagnose=False)
    assert lastgood.incidents(tmp_path)[0].action == "rollback"
    assert step._cache_size() == compiled


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"params": jnp.ones(4), "b": jnp.ones(1)}, "params was saved with shape"),
        (line(b=jnp.ones(1, jnp.bfloat16)), "b was saved as float32"),
        (line(), "no leaf b"),
        (line(b=jnp.ones(1), c=jnp.ones(1)), "no leaf c"),
    ],
)
def test_a_checkpoint_that_does_not_fit_names_the_leaf(other, named, tmp_path):
    train(tmp_path, line(b=jnp.ones(1)), line_step, [1.0])
    with Guard(tmp_path) as guard, pytest.raises(ValueError, match=named):
        guard.restore(other)


def test_a_checkpoint_is_an_ordinary_orbax_one(tmp_path):
    state = train(tmp_path, linen_state(), jitted_step, batches())
    with ocp.StandardCheckpointer() as orbax:
        assert values(orbax.restore(lastgood.latest(tmp_path), state)) == values(state)


def test_a_relative_path_works_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Guard("runs/é a") as guard:
        monkeypatch.chdir("runs")
        guard.wrap(line_step)(line(), 1.0)
    assert train("é a", line(), line_step, [1.0, 1.0])["params"][0] == 3


def test_a_flipped_bit_falls_back_to_the_checkpoint_before(tmp_path, said):
    train(tmp_path, line(0.0), line_step, [1.0] * 4, every_n_train_steps=2)
    flip_a_bit(next(tmp_path.glob("*/*-step-4/state/ocdbt.process_0/d/*")))
    with Guard(tmp_path) as guard:
        assert (guard.restore(line())["params"][0], guard.step) == (2, 2)
    assert said("damaged")


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_a_donating_step_leaves_the_last_state_on_disk(error, tmp_path):
    donating = jax.jit(line_step, donate_argnums=0)

    def step(state, push):
        result = donating(state, push)
        if push == 0:
            raise error
        return result

    with pytest.raises(error):
        train(tmp_path, line(0.0), step, [1.0] * 5 + [0.0])
    with Guard(tmp_path) as guard:
        assert (guard.restore(line())["params"][0], guard.step) == (5, 5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", -signal.SIGINT)])
def test_a_signal_leaves_the_last_state_on_disk(name, status, tmp_path):
    code = """
        import os, signal, sys, time
        from tests.flax.support import Guard, line, line_step
        # A job in the background inherits Ctrl-C as ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Guard(sys.argv[1]) as guard:
            step, state = guard.wrap(line_step), line(0.0)
            for _ in range(3):
                state, _ = step(state, 1.0)
            os.kill(os.getpid(), getattr(signal, sys.argv[2]))
            time.sleep(60)
    """
    python(code, tmp_path, name, returncode=status)
    with Guard(tmp_path) as guard:
        assert guard.restore(line())["params"][0] == 3


def test_a_guard_works_off_the_main_thread_and_without_with(tmp_path):
    thread = threading.Thread(target=train, args=(tmp_path, line(0.0), line_step, [1.0, np.nan]))
    thread.start()
    thread.join()
    guard = Guard(tmp_path)
    step = guard.wrap(line_step)
    state, _ = step(guard.restore(line()), 1.0)
    guard.close()
    assert (state["params"][0], saved_steps(tmp_path)) == (2, [2, 3])
    with pytest.raises(RuntimeError, match="closed"):
        step(state, 1.0)
