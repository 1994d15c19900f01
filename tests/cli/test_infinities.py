"""Which values are damage, and which are meant."""

import pytest
import torch
from torch import nn

import lastgood
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.cli.support import INF, NAN, causal, save, weights
from tests.lightning.support import Module, loader, trainer

T = torch.tensor
HEALTHY = {
    "attn.bias": causal()[None, None],
    "block.positions": weights(6, 6) + causal(6),
    "head.banned": T([0, 0, -INF, 0]),
    "attn.window": T([0, -1e4, -INF]).repeat(4, 1),
    "attn.causalMask": torch.full((3,), -INF),
    "attn.masked_bias": T(-INF),
    "best_loss": T(INF),
    "best_val_losses": T([0.3, INF]),
    "scheduler.last": T(INF),
    "fake_quant.activation_post_process.min_val": T([INF, INF]),
    "metric.max_value": T(-INF),
    "action_high": T([1, INF]),
    "patience": INF,
    "val_loss": NAN,
    "optimizer.param_groups.0.max_grad": INF,
}
DAMAGE = {
    "layer.weight": weights(put=INF),
    "layer.table": weights(put=-INF),
    "tiny": weights(3, put=-INF),
    "everything": torch.full((4, 4), -INF),
    "norm.weight": T([1, 1, 1, -INF, -INF]),
    "layer.bias": T([0, 0, 0, -INF]),
    "logit_scale": T(INF),
    "temperature": T(-INF),
    "mask_token": weights(put=-INF),
    "mask_head.weight": weights(put=-INF),
    "attn.mask": T([0, -INF, NAN]),
    "other.mask": T([0, -INF, INF]),
    "best_model.temperature": T(INF),
    "best_loss": T(NAN),
    "optimizer.state.0.max_exp_avg_sq": T(INF),
    "optimizer.state.0.momentum_buffer": T([0, 0, -INF]),
    "optimizer.param_groups.0.lr": NAN,
    "callbacks.EMA.average.0": weights(put=INF),
}


def test_meant_values_are_notes(scan, tmp_path):
    found = scan(save(HEALTHY, tmp_path / "a.pt"))
    assert (found.code, set(found.healthy)) == (0, set(HEALTHY))


def test_lookalikes_are_damage(scan, tmp_path):
    assert set(scan(save(DAMAGE, tmp_path / "a.pt")).bad) == set(DAMAGE)


def test_ignore_takes_names_with_or_without_the_checkpoints_prefix(scan, tmp_path):
    content = {"state_dict": {name: weights(put=NAN) for name in ("a.w", "b.w", "c.w")}}
    path = save(content, tmp_path / "a.ckpt")
    found = scan(path, "--ignore", "a.*", "--ignore", "state_dict.b.w")
    assert (list(found.bad), found.checkpoints[0]["ignored"]) == (["state_dict.c.w"], 2)


def test_what_a_guard_was_told_to_ignore_is_ignored(scan, tmp_path):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("cache", torch.full((2,), NAN))
    with Guard(tmp_path, model, torch.optim.SGD(model.parameters()), ignore="cache") as guard:
        guard.wrap(lambda: 0.0)()
    found = scan(tmp_path)
    assert (list(found.bad), found.checkpoints[0]["ignored"]) == ([], 1)


def with_torch_guard(model, folder):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Guard(folder, model, optimizer) as guard:
        guard.wrap(
            lambda: (model.net(torch.ones(2, 4)).sum().backward(), optimizer.step(), T(0.0))[2]
        )()
    return "model"


def with_callback(model, folder):
    trainer(LastGood(folder)).fit(model, loader([(torch.ones(2, 4), torch.ones(2, 1))]))
    return "state_dict"


@pytest.mark.parametrize("train", [with_torch_guard, with_callback])
def test_a_guards_record_is_exact(train, scan, tmp_path):
    model = Module()
    model.table = nn.Buffer(weights(1100, 1000, put=INF).T)
    model.mask = nn.Buffer(causal())
    model.zeros = nn.Buffer(torch.zeros(5))
    key = train(model, tmp_path / "run")
    found = scan(tmp_path / "run")
    assert (found.code, found.healthy) == (0, {f"{key}.table": (0, 1), f"{key}.mask": (0, 10)})
    assert found.newest == lastgood.latest(tmp_path / "run")

    content = torch.load(found.newest)
    content[key]["mask"][0, 0] = content[key]["zeros"][0] = content[key]["table"][-1, -1] = -INF
    found = scan(save(content, tmp_path / "changed.pt"))
    assert found.bad == {f"{key}.{name}": (0, 1) for name in ("mask", "zeros", "table")}
