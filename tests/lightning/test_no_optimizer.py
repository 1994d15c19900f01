"""A module that has no optimizer."""

from lastgood.lightning import LastGood
from tests.lightning.support import Module, fit
from tests.support import actions
from tests.torch.support import batches


def test_a_module_without_an_optimizer_is_guarded(tmp_path):
    class Calibrates(Module):
        def training_step(self, batch, batch_idx):
            self.net(batch[0])

        def configure_optimizers(self):
            return None

    fit(Calibrates(), batches(bad=[3]), LastGood(tmp_path))
    assert actions(tmp_path) == [(3, "skip")]
