"""A version of Lightning that lacks something which the guard patches."""

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

from lastgood.lightning import LastGood
from tests.lightning.support import Module, loader, trainer
from tests.torch.support import batches


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (_TrainingEpochLoop, "update_lr_schedulers"),
        (_ResultCollection, "update_metrics"),  # only a resume patches it
        (ModelCheckpoint, "_save_topk_checkpoint"),
    ],
)
def test_the_run_is_refused_before_it_starts(owner, name, tmp_path, monkeypatch):
    monkeypatch.delattr(owner, name)
    made = trainer(LastGood(tmp_path / "run"), ModelCheckpoint(tmp_path / "own"))
    with pytest.raises(NotImplementedError) as refusal:
        made.fit(Module(), loader(batches()))
    assert f"lightning {lightning.__version__}," in str(refusal.value)
    assert f"{owner.__name__}.{name}." in str(refusal.value)
    assert made.global_step == 0
    assert not (tmp_path / "run").exists()
