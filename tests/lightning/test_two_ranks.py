"""Manual optimization under DDP, where Lightning itself arms the all-reduce."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import actions, python

CODE = """
    import os, sys, torch
    folder, rank = sys.argv[1], int(sys.argv[2])
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    from tests.lightning.test_accumulation import ByHand, LastGood, batches, fit
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    data = batches(6, bad=[1] * rank)
    fit(ByHand(), data, LastGood(folder + "/run"), use_distributed_sampler=False, **options)

    class Wary(ByHand):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            if torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0).isfinite():
                self.optimizers().step()

    guard = LastGood(folder + "/wary")
    trainer = fit(Wary(), data, guard, use_distributed_sampler=False, **options)
    assert trainer.optimizers[0].state_dict()["state"][0]["step"] == 5, "a sound batch is lost"
"""


@pytest.mark.slow
def test_one_rank_reruns_a_window_and_both_go_on(tmp_path):
    with ThreadPoolExecutor(2) as ranks:
        list(ranks.map(lambda rank: python(CODE, tmp_path, str(rank)), range(2)))
    assert actions(tmp_path / "run") == [(0, "skip")]
