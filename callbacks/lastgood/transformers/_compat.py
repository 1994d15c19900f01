"""All that this package uses of the internals of `transformers`.

That is whatever it does not document, whether or not its name begins with an underscore.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers.trainer
from transformers import Trainer, TrainerCallback

from lastgood.runtime.patching import Patches, PatchPoint, require_patch_points
from lastgood.storage import layout

# For good.
# No hook runs ahead of a resume or a save, or after an exception.
TRAIN = PatchPoint("Trainer", "train")
SAVE_CHECKPOINT = PatchPoint("Trainer", "_save_checkpoint")
SAVE_MODEL = PatchPoint("Trainer", "save_model")
WRITE_MODEL = PatchPoint("Trainer", "_save")
PUSH = PatchPoint("Trainer", "push_to_hub")

# For the run.
# `on_train_begin` comes after the loading.
LOAD_MODEL = PatchPoint("Trainer", "_load_from_checkpoint")
LOAD_OPTIMIZER = PatchPoint("Trainer", "_load_optimizer_and_scheduler")
# Callbacks get neither batches nor losses, and cannot veto a save that an evaluation asks for.
FETCH_WINDOW = PatchPoint("Trainer", "get_batch_samples")
TRAINING_STEP = PatchPoint("Trainer", "training_step")
AFTER_STEP = PatchPoint("Trainer", "_maybe_log_save_evaluate")
# `on_log` comes after the reporters', and after `log_history`.
LOG = PatchPoint("Trainer", "log")
# After a resume. No hook comes between the skipping of batches and the next draw.
SKIP_BATCHES = PatchPoint("transformers.trainer", "skip_first_batches")
LOAD_RANDOM_STATE = PatchPoint("Trainer", "_load_rng_state")

# While a checkpoint is written, or a rerun counts its labels.
ARGUMENTS = PatchPoint("Trainer", "args")

# While a checkpoint is written.
# The Trainer's writer takes no path and no options, and waits for the other ranks.
RUN_FOLDER = PatchPoint("Trainer", "_get_output_dir")
STORE_FLOS = PatchPoint("Trainer", "store_flos")
WRITE_CARD = PatchPoint("Trainer", "create_model_card")
BEST_STEP = PatchPoint("TrainerState", "best_global_step")
PROCESS_INDEX = PatchPoint("PartialState", "process_index")
SAVES_HERE = PatchPoint("PreTrainedModel", "should_save_on_this_rank")
SAVE_PRETRAINED = PatchPoint("PreTrainedModel", "save_pretrained")

# While the Trainer pushes to the Hub. Each version has one of these.
UPLOAD = PatchPoint("transformers.trainer", "upload_folder")
HUB_CLIENT = PatchPoint("transformers.trainer", "hf_api")

TRAINER_MODULE: ModuleType = transformers.trainer
STATE_FILE = "trainer_state.json"
OPTIMIZER_FILE = "optimizer.pt"
SCHEDULER_FILE = "scheduler.pt"
FSDP_MODEL = "pytorch_model_fsdp"  # each begins the name of a file, or of a folder of shards
FSDP_OPTIMIZER = "optimizer"
ARGUMENTS_FILE = "training_args.bin"
MODEL_CARD = "README.md"
WHOLE_WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_PREFIX = "base_model.model."  # of the names in that
WEIGHTS_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

_FILE_OF_RANK = re.compile(r"(?:rng_state_|__|.*_rank)(\d+)(?:\.pth|_\d+\.distcp|\.bin)")
_SAVING = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler")


def require_patchable(trainer: Trainer) -> None:
    """Raises if this version of `transformers` lacks any of the above."""
    require_patch_points(globals(), (trainer, trainer.state))


def override_arguments(trainer: Trainer, patches: Patches, **values: object) -> None:
    """Gives the Trainer a copy of its `TrainingArguments`. The user's own stay as they are."""
    args = copy.copy(trainer.args)
    vars(args).update(values)
    patches.replace(trainer, ARGUMENTS, args)


# The loop.


def callbacks(trainer: Trainer) -> list[TrainerCallback]:
    return trainer.callback_handler.callbacks


def count_items(trainer: Trainer, window: Sequence[Any]) -> Any:
    """What the loss of this window is divided by, if the other ranks have as many labels.

    The Trainer would ask them, but a rerun may run on one rank alone.
    """
    args = trainer.args
    ranks = args.world_size if args.average_tokens_across_devices else 1
    with Patches() as patches:
        if ranks > 1:
            override_arguments(trainer, patches, average_tokens_across_devices=False)
        count = trainer._get_num_items_in_batch(list(window), args.device)
    return None if count is None else count * ranks


def set_sync_gradients(trainer: Trainer, sync: bool) -> None:
    trainer.accelerator.gradient_state._set_sync_gradients(sync)


def loader_behind(batches: Iterator[Any]) -> object:
    """That of Accelerate's iterator. A resume makes one that no callback is shown."""
    return inspect.getgeneratorlocals(batches).get("self") if inspect.isgenerator(batches) else None


def keep_epoch(loader: Any, rest: Any) -> None:
    """Older versions of Accelerate shuffle the `rest` of any epoch as that of the first."""
    if hasattr(loader, "iteration") and hasattr(rest, "set_epoch"):
        rest.set_epoch(loader.iteration)


def kept_eval_loaders(trainer: Trainer) -> list[object]:
    """Those that the run has used before its resume, and would have kept for their workers."""
    datasets = trainer.eval_dataset
    logged = {key for logs in trainer.state.log_history for key in logs}
    if datasets is None or not trainer.args.dataloader_persistent_workers:
        return []
    names = {f"eval_{name}": name for name in datasets} if isinstance(datasets, dict) else {}
    used = (name for key, name in (names or {"eval": None}).items() if f"{key}_runtime" in logged)
    return [trainer.get_eval_dataloader(name) for name in used]


def owes_evaluation(trainer: Trainer) -> bool:
    """Whether the checkpoint that it has resumed was written ahead of one that was due."""
    evaluates = trainer.args.eval_strategy != "no"
    return evaluates and _stored_control(trainer).get("should_evaluate", False)


def evaluate_and_save(trainer: Trainer, trial: Any, ignore_keys: list[str] | None) -> None:
    """Does what the loop would have done next, when the resumed checkpoint was written."""
    control = trainer.control
    control.should_evaluate = True
    control.should_save = _stored_control(trainer)["should_save"]
    loss = torch.zeros(())  # nothing is logged ahead of a step
    trainer._maybe_log_save_evaluate(loss, None, trainer.model_wrapped, trial, 0, ignore_keys, 0.0)


def _stored_control(trainer: Trainer) -> dict[str, bool]:
    flags: dict[str, bool] = (
        vars(trainer.state)["stateful_callbacks"].get("TrainerControl", {}).get("args", {})
    )
    return flags


def is_sharded_on_load(trainer: Trainer) -> bool:
    """Whether `from_pretrained` has spread the model over the ranks."""
    return bool(getattr(trainer, "is_distributed_loading_by_transformers", False))


def is_sharded(trainer: Trainer) -> bool:
    return bool(trainer.is_fsdp_enabled or is_sharded_on_load(trainer))


# Checkpoints.


def run_folder(trainer: Trainer, trial: Any) -> Path:
    """`output_dir`, or the folder in it of a hyper-parameter search's trial."""
    return Path(trainer._get_output_dir(trial))


def save_checkpoint(trainer: Trainer, trial: Any) -> None:
    trainer._save_checkpoint(trainer.model_wrapped, trial)


def has_own_saving(trainer: Trainer) -> bool:
    """Whether a subclass takes part in writing a checkpoint."""
    return any(_is_overridden(trainer, name) for name in _SAVING)


def has_own_model_loader(trainer: Trainer) -> bool:
    return _is_overridden(trainer, LOAD_MODEL.attribute)


def has_own_optimizer_loader(trainer: Trainer) -> bool:
    return _is_overridden(trainer, LOAD_OPTIMIZER.attribute)


def _is_overridden(trainer: Trainer, method: str) -> bool:
    return getattr(type(trainer), method) is not getattr(Trainer, method)


def under_live_names(save_pretrained: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """By default it gives some models' weights other names, which the Trainer does not load."""
    return save_pretrained(*args, **kwargs | {"save_original_format": False})


def writer_rank(name: str) -> int:
    """The rank that writes a file of a checkpoint."""
    file = name.rpartition("/")[2]
    match = _FILE_OF_RANK.fullmatch(file) or layout.TRAINER_OWN.fullmatch(file)
    return int(match[1]) if match else 0


def push_checkpoint(trainer: Trainer, folder: Path) -> None:
    trainer._push_from_checkpoint(str(folder))


def rotate(trainer: Trainer, folder: Path) -> None:
    """Version 5 has made a function of the method."""
    best = trainer.state.best_model_checkpoint
    function = getattr(TRAINER_MODULE, "rotate_checkpoints", None)
    limits = {"save_total_limit": trainer.args.save_total_limit, "best_model_checkpoint": best}
    call = partial(function, **limits) if function else getattr(trainer, "_rotate_checkpoints")  # noqa: B009
    call(output_dir=str(folder), use_mtime=True)


def load_random_state(trainer: Trainer, checkpoint: Path) -> None:
    trainer._load_rng_state(str(checkpoint))


def load_training_state(trainer: Trainer, checkpoint: Path) -> None:
    """The model, the optimizer, the scheduler and the loss scaler."""
    trainer._load_from_checkpoint(str(checkpoint))
    trainer._load_optimizer_and_scheduler(str(checkpoint))
    trainer._load_scaler(str(checkpoint))
