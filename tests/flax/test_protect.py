"""The user's own savers under `guard.protect`."""

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from orbax.checkpoint.checkpoint_managers import AnyPreservationPolicy, BestN, LatestN

import lastgood
from lastgood.flax import Guard
from tests.flax.support import line, line_step, nnx_state, train
from tests.support import actions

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


def test_a_save_ahead_of_the_first_step_is_the_starting_state(tmp_path):
    train(tmp_path, line(), line_step, [1.0])
    written = []
    with Guard(tmp_path) as guard:
        save = guard.protect(written.append)
        for mask in ([0.0, -INF], [-INF, -INF], [0.0, NAN]):
            save(line(mask=jnp.array(mask)))
        assert guard.restore(line())["params"][0] == 2
    assert (len(written), len(actions(tmp_path))) == (1, 2)
