"""The set-ups of a Trainer that cannot be guarded, and the objects of one that can."""

from typing import NoReturn

from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from lastgood.core import extras
from lastgood.torch import _compat as torch_compat
from lastgood.torch import averages, unsupported
from lastgood.torch.state import TrainingState
from lastgood.transformers import _compat
from lastgood.transformers.side_modules import SideEntry, SideModules

# In the names of optimizers that update each weight during the backward pass.
_UPDATES_IN_BACKWARD = ("lomo", "layerwise")


def require_supported(trainer: Trainer) -> None:
    """Call before `train`, and again once the optimizer exists."""
    extras.require_recent("transformers")
    _compat.require_patchable(trainer)
    optimizer = trainer.optimizer and torch_compat.unwrap_optimizer(trainer.optimizer)
    chosen = trainer.args.optim
    name = type(optimizer).__name__ if optimizer else str(getattr(chosen, "value", chosen))
    if any(word in name.lower() for word in _UPDATES_IN_BACKWARD):
        _refuse(f"the optimizer {name}, which updates the weights during the backward pass")
    if trainer.is_deepspeed_enabled:
        _refuse("DeepSpeed, which makes the update out of its sight", "FSDP2")
    if trainer.args.device.type == "xla" or is_sagemaker_mp_enabled():
        _refuse("XLA or SageMaker's model parallelism, which make the update out of its sight")
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        _refuse("the first version of FSDP under the Trainer", "FSDP2")
    if (getattr(trainer.model, "tp_size", None) or 1) > 1:
        _refuse("tensor parallelism under the Trainer", "FSDP2")
    unsupported.require_visible_update([trainer.model, optimizer])


def training_state(trainer: Trainer, started: bool, side: SideModules) -> TrainingState:
    """Until the run has `started`, the optimizer and the scheduler may be an earlier run's."""
    assert trainer.model is not None
    model = torch_compat.unwrap_model(trainer.model)
    if not started:
        return TrainingState({"": model}, [])
    assert trainer.optimizer is not None
    scaler = trainer.accelerator.scaler
    return TrainingState(
        {"": model},
        [torch_compat.unwrap_optimizer(trainer.optimizer)],
        schedulers=[trainer.lr_scheduler] if trainer.lr_scheduler else [],
        scalers=[scaler] if scaler is not None and scaler.is_enabled() else [],
        ema=[*averages.find(model, _compat.callbacks(trainer)), *side.carried.values()],
        helpers=[*_compat.callbacks(trainer), trainer.state],
        rewound=[lambda to: SideEntry(side, to)],
        wrappers=[model if trainer.model_wrapped is None else trainer.model_wrapped],
        # `global_step` ends the run and never goes back, so a rewound schedule would not finish.
        rewinds_schedule=False,
    )


def _refuse(what: str, instead: str = "another set-up") -> NoReturn:
    raise NotImplementedError(
        f"lastgood cannot guard {what}. Use {instead}, or train without LastGood."
    )
