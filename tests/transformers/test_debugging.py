"""`rerun` after a Trainer's halt."""

import peft
import pytest
import torch

import lastgood
from lastgood.torch import rerun
from tests.torch.support import assert_same
from tests.transformers.support import guarded, in_steps, samples, tiny, with_lora


def with_added_adapter():
    model = tiny()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return model


def with_trained_base():
    model = with_lora(tiny())
    model.get_base_model().transformer.ln_f.requires_grad_()
    return model


@pytest.mark.parametrize("build", [tiny, with_added_adapter, with_trained_base])
def test_rerun_loads_the_weights_of_the_trainers_folder(build, tmp_path):
    halting = {"policy": lastgood.Policy.halt()}
    made = guarded(tmp_path, samples(bad=in_steps(2)), model=build(), guard=halting)
    with pytest.raises(lastgood.TrainingHalted) as halt:
        made.train()
    model = build().to(made.args.device)
    loss = rerun(lambda batch: model(**batch).loss, halt.value, model=model)
    assert torch.isnan(loss)
    assert_same(dict(model.state_dict()), dict(made.model.state_dict()))
