"""The user's own savers under `guard.protect`."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training import checkpoints
from orbax.checkpoint import v1
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, BestN, LatestN

import lastgood
from lastgood.flax import Guard
from tests.flax.support import line, line_step, nnx_state, train
from tests.support import actions
from tests.versions import needs

NAN, INF = float("nan"), float("inf")
FORMS = {
    "standard": ocp.args.StandardSave,
    "pytree": ocp.args.PyTreeSave,
    "composite": lambda state: ocp.args.Composite(
        state=ocp.args.StandardSave(state), notes=ocp.args.JsonSave({"best": INF})
    ),
}


def manager(folder, **options):
    return ocp.CheckpointManager(folder / "own", options=ocp.CheckpointManagerOptions(**options))


@pytest.mark.parametrize("form", FORMS)
def test_rotation_keeps_the_good_checkpoints(form, tmp_path):
    mask = jnp.array([0.0, -INF])
    states = [line(w, mask=mask) for w in (1.0, 2.0, NAN, INF)] + [line(mask=mask[::-1])]
    options = {"preservation_policy": LatestN(2)}
    with Guard(tmp_path) as guard, guard.protect(manager(tmp_path, **options)) as saver:
        guard.restore(states[0])
        saved = [saver.save(i, args=FORMS[form](state)) for i, state in enumerate(states)]
        saver.wait_until_finished()
        assert saver.all_steps() == [0, 1]
    assert saved == [True, True, False, False, False]
    assert [action for _, action in actions(tmp_path)] == ["refuse_save"] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"best_fn": lambda metrics: metrics["loss"], "best_mode": "min", "max_to_keep": 2},
        {
            "preservation_policy": AnyPreservationPolicy(
                [BestN(get_metric_fn=lambda metrics: metrics["loss"], reverse=True, n=2)]
            )
        },
    ],
)
def test_a_nan_score_cannot_push_the_best_checkpoints_out(options, tmp_path):
    with Guard(tmp_path) as guard, guard.protect(manager(tmp_path, **options)) as saver:
        guard.restore(line())
        for step, loss in enumerate([2.0, 1.0, NAN, NAN]):
            metrics = {"loss": loss, "unranked": NAN}
            saver.save(step, args=ocp.args.StandardSave(line()), metrics=metrics)
        saver.wait_until_finished()
        assert saver.all_steps() == [0, 1]
    assert len(actions(tmp_path)) == 2


def test_only_saves_that_would_happen_are_refused(tmp_path):
    with Guard(tmp_path) as guard, manager(tmp_path, save_interval_steps=5) as saver:
        guard.restore(line())
        save = guard.protect(saver.save)
        save(0, args=ocp.args.StandardSave(line()))
        save(1, args=ocp.args.StandardSave(line(NAN)))
        assert actions(tmp_path) == []
        assert not save(2, args=ocp.args.StandardSave(line(NAN)), force=True)
        assert len(actions(tmp_path)) == 1


def test_a_function_or_a_checkpointer_is_protected_too(tmp_path):
    written, (model, *_) = [], nnx_state()
    with Guard(tmp_path, ignore="first.bias") as guard, ocp.StandardCheckpointer() as orbax:
        guard.restore(model)
        save = guard.protect(lambda path, target: written.append(path))
        model.first.bias[...] = jnp.full(8, NAN)
        save("ignored", target={"model": model})
        model.last.bias[...] = jnp.full(1, NAN)
        assert save("corrupt", target={"model": model}) is False
        guard.protect(orbax).save(tmp_path / "corrupt", nnx.state(model))
        guard.protect(np.save)(tmp_path / "corrupt.npy", np.full(2, NAN))
    assert written == ["ignored"]
    assert not list(tmp_path.glob("corrupt*"))
    assert lastgood.incidents(tmp_path)[0].tensors[0].name == "model.last.bias"


@dataclasses.dataclass
class Bundle:
    content: object
    parent: object = None
    best: float = INF


def test_a_dataclass_that_is_no_pytree_is_looked_into(tmp_path):
    written = []
    with Guard(tmp_path) as guard:
        guard.restore(line())
        for weight in (1.0, NAN):
            bundle = Bundle(Bundle(line(weight)))
            bundle.content.parent = bundle
            guard.protect(written.append)({"all": bundle})
    assert len(written) == 1
    assert lastgood.incidents(tmp_path)[0].tensors[0].name == "all.content.content.params"


def test_a_list_is_looked_into_whatever_the_keys_of_its_dicts(tmp_path):
    written = []
    with Guard(tmp_path) as guard:
        guard.restore(line())
        for weight in (1.0, NAN):
            guard.protect(written.append)([{0: Bundle(line(weight)), "name": "a"}])
    assert (len(written), len(actions(tmp_path))) == (1, 1)


def test_a_save_ahead_of_the_first_step_is_the_starting_state(tmp_path):
    train(tmp_path, line(), line_step, [1.0])
    written = []
    with Guard(tmp_path) as guard:
        save = guard.protect(written.append)
        for mask in ([0.0, -INF], [-INF, -INF], [0.0, NAN]):
            save(line(mask=jnp.array(mask)))
        assert guard.restore(line())["params"][0] == 2
    assert (len(written), len(actions(tmp_path))) == (1, 2)


@needs("orbax-checkpoint>=0.12")
@pytest.mark.parametrize(
    "way", ["save", "save_async", "save_checkpointables", "save_checkpointables_async"]
)
def test_every_way_in_which_a_v1_checkpointer_saves_is_checked(way, tmp_path):
    newest = v1.training.preservation_policies.LatestN(1)
    with (
        Guard(tmp_path) as guard,
        v1.training.Checkpointer(tmp_path / "own", preservation_policy=newest) as saver,
    ):
        guard.restore(line())
        save = getattr(guard.protect(saver), way)
        assert save(0, {"state": line()})
        saver.wait()
        assert not save(1, {"state": line(NAN)})
        saver.wait()
        assert [checkpoint.step for checkpoint in saver.checkpoints] == [0]
    assert len(actions(tmp_path)) == 1


@contextlib.contextmanager
def own_saver(kind, guard, folder):
    """A function that saves a state under its own step, and one that reads a step back."""
    if kind == "v1":
        with guard.protect(v1.training.Checkpointer(folder / "own")) as saver:
            yield saver.save, saver.load
    elif kind == "legacy":
        save = guard.protect(checkpoints.save_checkpoint)
        yield (
            lambda step, state: save(folder / "own", state, step, keep=10),
            lambda step: checkpoints.restore_checkpoint(folder / "own", None, step),
        )
    elif kind == "path":
        with guard.protect(ocp.PyTreeCheckpointer()) as saver:
            yield (
                lambda step, state: saver.save(folder / "own" / str(step), state),
                lambda step: saver.restore(folder / "own" / str(step)),
            )
    else:
        with guard.protect(manager(folder, enable_async_checkpointing=False)) as saver:

            def save(step, state):
                if kind != "asks first" or saver.should_save(step):
                    saver.save(step, args=ocp.args.StandardSave(state), force=kind == "forced")

            yield save, saver.restore


@pytest.mark.parametrize(
    "kind",
    [
        "manager",
        "forced",
        "asks first",
        pytest.param("v1", marks=needs("orbax-checkpoint>=0.12")),
        "path",
        "legacy",
    ],
)
def test_after_a_rollback_the_new_steps_replace_the_abandoned_ones(kind, tmp_path):
    @jax.jit
    def count(state, push):
        """Weights above 3 are past help: only a rollback brings the run on."""
        params = state["params"] + push + jnp.where(state["params"] > 3.5, NAN, 0)
        return {"params": params, "step": state["step"] + 1}, {"loss": 1.0}

    with Guard(tmp_path) as guard, own_saver(kind, guard, tmp_path) as (save, load):
        state, step = guard.restore(line(step=jnp.array(0))), guard.wrap(count)
        while not any(action == "rollback" for _, action in actions(tmp_path)):
            state, _ = step(state, 1.0)
            save(int(state["step"]), state)
        for _ in range(2):
            state, _ = step(state, -1.0)
            save(int(state["step"]), state)
        assert load(2)["params"][0] == state["params"][0] < 1
    if kind not in ("path", "legacy"):
        assert sorted(path.name for path in (tmp_path / "own").iterdir()) == [*"012", "abandoned"]
