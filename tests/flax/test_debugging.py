"""`diagnose` and `rerun`, tested hints, and the inside of `pmap` and `shard_map`."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import lastgood
from lastgood import Policy
from lastgood.flax import Guard, diagnose, rerun
from tests.flax.support import line, train, values
from tests.flax.test_diagnosis import Net, descending, only_incident, rows

WEIGHTS = {"w": np.ones(3, np.float32)}


def root_loss(params, x):
    return jnp.sqrt(params["w"] * x).sum()


@pytest.mark.parametrize(
    ("transform", "value", "phase"),
    [
        (lambda f: f, -1, "forward"),
        (lambda f: f, 0, None),
        (jax.value_and_grad, -1, "forward"),
        (jax.value_and_grad, 0, "backward"),
        (jax.value_and_grad, np.nan, "input"),
        (jax.value_and_grad, 1, None),
        (jax.grad, -1, "forward"),
        (lambda f: jax.jit(jax.grad(jax.jit(f)), donate_argnums=0), 0, "backward"),
    ],
)
def test_diagnose_finds_the_origin_in_any_function(transform, value, phase):
    params = {"w": jnp.ones(3)}
    origin = diagnose(transform(root_loss), params, x=rows(1, 2, value))
    assert (origin and origin.phase) == phase
    assert not params["w"].is_deleted()
    if origin:
        assert "  rows     2\n" in str(origin)
        assert phase == "input" or "return jnp.sqrt(params" in str(origin)


def test_diagnose_blames_no_update_in_a_function_that_it_cannot_trace():
    origin = diagnose(lambda x: jnp.asarray(np.asarray(jnp.log(x))).sum(), rows(1, -1))
    assert (origin.phase, origin.op, origin.rows) == ("forward", None, (1,))


def test_diagnose_names_an_nnx_module_and_leaves_it_alone():
    model = Net()
    origin = diagnose(nnx.value_and_grad(lambda m, x: m(x).sum()), model, rows(4, 4, 0.5))
    assert (origin.op, origin.module, origin.rows) == ("sqrt", "second", (2,))
    assert values(nnx.state(model)) == values(nnx.state(Net()))


def test_diagnose_names_a_weight_and_passes_an_error_on():
    params = {"w": jnp.ones(3), "b": jnp.array([0, 3e37, 0])}
    origin = diagnose(lambda p, x: jnp.square(p["w"] * x + p["b"]).sum(), params, rows(1, 2))
    assert "The weight p.b holds 3e+37" in origin.hint
    with pytest.raises(KeyError):
        diagnose(root_loss, {}, rows(1))


@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward")])
def test_the_phase_is_right_for_a_step_that_returns_no_loss(value, phase, tmp_path):
    step = descending(lambda params, x: jnp.sqrt(jnp.sum(params * x)))
    with Guard(tmp_path) as guard:
        guard.wrap(jax.jit(lambda state, x: step(state, x)[0]), loss=None)(line(), rows(value))
    assert (guard.last_incident.origin.phase, guard.last_incident.origin.op[:4]) == (phase, "sqrt")


def test_pmap_is_traced_and_its_rows_are_counted_through_the_devices(tmp_path):
    def step(state, x, key):
        noisy = x * jax.random.uniform(key, x.shape, minval=1, maxval=2)
        loss, grads = jax.value_and_grad(root_loss)(state["params"], noisy)
        params = optax.apply_updates(state["params"], lax.pmean({"w": 1e-3 * grads["w"]}, "batch"))
        return {"params": params}, lax.pmean(loss, "batch")

    mapped = jax.pmap(step, "batch", in_axes=(None, 0, 0), out_axes=(None, 0))
    keys = jax.random.split(jax.random.key(0))
    x = np.ones((2, 4, 3), "f4")
    with Guard(tmp_path) as guard:
        guarded = guard.wrap(mapped)
        state, _ = guarded({"params": WEIGHTS}, x, keys)
        x[1, 2] = 0
        guarded(state, x, keys)
    origin = guard.last_incident.origin
    assert (origin.phase, origin.op, origin.rows) == ("backward", "sqrt (div)", (6,))
    assert origin.source == 'return jnp.sqrt(params["w"] * x).sum()'


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_a_nan_is_followed_through_collectives_in_a_loop(explicit):
    def local(x):
        def turn(carry, _):
            return lax.ppermute(carry, "d", [(0, 1), (1, 0)]), lax.pmax(carry.sum(), "d")

        decoy = jnp.log(-x)
        roots = lax.cond(lax.axis_index("d") == 1, jnp.sqrt, jnp.abs, x)
        passed, _ = lax.scan(turn, jnp.stack([decoy, roots]), length=3)
        return lax.all_gather(passed[1], "d", tiled=True)

    mesh = jax.make_mesh((2,), ("d",)) if explicit else Mesh(jax.devices()[:2], ("d",))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    x = jax.device_put(rows(-1, 1, 1, -1), jax.NamedSharding(mesh, P("d")))
    origin = diagnose(lambda x: mapped(x).sum(), x)
    assert (origin.op, origin.rows) == ("cond (sqrt)", (3,))


def test_a_margin_that_tracing_has_rounded_away_is_not_said_to_fail_in_float32():
    def normalised(x):
        half = x.astype(jnp.float16)
        return (half / (half.sum(1, keepdims=True) + 1e-8)).sum()

    hint = str(diagnose(normalised, rows(1, 0)))
    assert "float16" in hint and "fails in float32" not in hint and "add an epsilon" not in hint


def test_an_overflow_that_training_has_caused_is_tested_from_the_snapshot(tmp_path):
    step = descending(lambda w, x: jnp.sum(0 * jnp.exp(w * x) - w), optax.sgd(20.0))
    with pytest.raises(lastgood.TrainingHalted) as halt:
        train(tmp_path, line(), jax.jit(step), [rows(1)] * 9, policy=Policy.halt())
    hint = str(halt.value.incident.origin)
    assert "learning rate" in hint and "finite from the weights of step 0" in hint


def test_a_nan_that_picks_a_branch_is_the_origin(tmp_path):
    def loss_fn(params, x):
        count = lax.cond(jnp.log(x).sum() > -9, lambda: 1.0, lambda: 0.0)
        return params.sum() / count

    origin = only_incident(tmp_path, jax.jit(descending(loss_fn)), [rows(1, 1), rows(1, -1)]).origin
    assert (origin.op, origin.rows) == ("log", (1,))


def test_rerun_takes_a_batch_of_any_type_and_the_steps_own_key(tmp_path):
    @flax.struct.dataclass
    class Graph:
        nodes: jax.Array
        name: str = flax.struct.field(pytree_node=False)

    @jax.jit
    def step(graph, state, *, scale):
        key, used = jax.random.split(state["key"])
        draw = jax.random.normal(used)
        return state | {"key": key}, {"loss": jnp.log(graph.nodes).sum() * scale, "draw": draw}

    state = line() | {"key": jax.random.key(0)}
    with Guard(tmp_path) as guard:
        graph = Graph(jnp.zeros(2, jnp.bfloat16), "bad")
        after, result = guard.wrap(step, state_argnums=1)(graph, state, scale=2.0)
    _, again = rerun(step, guard.last_incident, after)
    assert (again["loss"], again["draw"]) == (-np.inf, pytest.approx(result["draw"]))


@pytest.mark.slow
def test_a_replay_on_one_mesh_leaves_nothing_in_the_way_of_one_on_another():
    def local(x):
        return lax.cond(lax.axis_index("d") == 1, jnp.sqrt, jnp.abs, jnp.where(x < 9, x, 0.0))

    for count in (2, 4):
        mesh = Mesh(jax.devices()[:count], ("d",))
        mapped = jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
        assert "sqrt" in diagnose(jax.jit(mapped), rows(*[-1] * count)).op
