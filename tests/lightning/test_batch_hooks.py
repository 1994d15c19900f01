"""What `on_train_batch_end` does to the state, behind the verdict and the Trainer's saves."""

import copy

import lightning.pytorch as L
import pytest

from lastgood.lightning import LastGood
from tests.lightning.support import Module, fit
from tests.torch.support import assert_same, batches, without


class Teacher(L.Callback):
    """No name shows that it keeps an average."""

    def __init__(self, as_module):
        self.as_module, self.seen = as_module, 0

    def on_train_start(self, trainer, module):
        self.slow = copy.deepcopy(module.net if self.as_module else [*module.net.parameters()])

    def weights(self):
        return [*(self.slow.parameters() if self.as_module else self.slow)]

    def on_train_batch_end(self, trainer, module, *args):
        self.seen += 1
        for mean, weight in zip(self.weights(), module.net.parameters(), strict=True):
            mean.data.lerp_(weight.data, 1 / (self.seen + 1))


class Records(L.Callback):
    def __init__(self):
        self.history, self.seen = [], 0

    def on_train_batch_end(self, trainer, module, *args):
        self.last = copy.deepcopy(module.state_dict())
        self.history.append(self.last)
        self.seen += 1


@pytest.mark.parametrize("as_module", [False, True])
def test_a_skip_holds_an_average_of_any_name_and_no_record(as_module, tmp_path):
    guarded, twin, records = Teacher(as_module), Teacher(as_module), Records()
    fit(Module(), batches(bad=[1, 4]), LastGood(tmp_path), guarded, records)
    fit(Module(), without(batches(), [1, 4]), twin)
    assert_same(guarded.weights(), twin.weights())
    assert (len(records.history), records.seen) == (8, 8)
