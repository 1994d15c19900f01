"""The public callback. It runs each call to `Trainer.train` as a `GuardedTraining`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import HPSearchBackend, TrainOutput

from lastgood.core import arguments, settings
from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import Incident
from lastgood.core.options import OnIncident, validate_options
from lastgood.core.policy import Policy
from lastgood.runtime.patching import Patches
from lastgood.runtime.run_state import RunStatus
from lastgood.storage import runs
from lastgood.transformers import _compat, setups
from lastgood.transformers.train_loop import GuardedTraining

_CHECKPOINT = "resume_from_checkpoint"
_IGNORE_KEYS = "ignore_keys_for_eval"


class LastGood(TrainerCallback):
    """Checks every step of a Trainer's run, keeps its last finite state, and gates its saves.

    Args:
        trainer: The Trainer that this callback is then added to.
        dirpath: The folder for checkpoints and the incident journal. By default `lastgood` in the
            Trainer's `output_dir`.
        policy: When to skip, roll back and halt: a `Policy`, or a mapping of its arguments.
        diagnose: Whether an incident may be traced to its origin.
        ignore: `fnmatch` patterns for tensors that may hold NaN or Inf.
        every_n_train_steps: Attempts between checkpoints. None: timed to cost under about 1% of
            the run. 0: no periodic ones.
        keep: How many checkpoints stay, besides the newest confirmed one.
        on_incident: Called with each `Incident` once it is journaled.
        low_memory: Keep no second copy of the state on the device, at a cost when a step fails.
        late: Under a fused optimizer, leave the veto to the device and read it at the next step.
        resume: Resume from the newest checkpoint in `dirpath`, if `train` is given none. The
            trials of a hyper-parameter search start afresh.
        resume_lr: A new base learning rate for the first parameter group of a resumed run. The
            other groups and the schedule are scaled with it.

    Raises:
        NotImplementedError: The Trainer's set-up cannot be protected.
        TypeError, ValueError: An argument is wrong. The message names it.
        FolderInUse: From `train`: another live run holds `dirpath`.
        OSError, ValueError: From `train`: a trial in its first step shows that the run could not
            be resumed, or its last save has failed.
        TrainingHalted: From `train`: the run was halted.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from lastgood.transformers import LastGood
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
        >>> trainer = Trainer(model, TrainingArguments("out"), train_dataset=data)
        >>> trainer.add_callback(LastGood(trainer, "runs/a", resume=True))
        >>> trainer.train().global_step
        {'train_runtime': ...}
        3
    """

    def __init__(
        self,
        trainer: Trainer,
        dirpath: str | os.PathLike[str] | None = None,
        *,
        policy: Policy | Mapping[str, Any] | None = None,
        diagnose: bool = True,
        ignore: Iterable[str] = (),
        every_n_train_steps: int | None = None,
        keep: int = 3,
        on_incident: OnIncident | None = None,
        low_memory: bool = False,
        late: bool = False,
        resume: bool = False,
        resume_lr: float | None = None,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                f"`trainer` must be a transformers.Trainer, not {trainer!r}. Make that first, and "
                "then call trainer.add_callback(LastGood(trainer))."
            )
        self._options = validate_options(
            policy, diagnose, ignore, every_n_train_steps, keep, on_incident, low_memory, late
        )
        self._trainer = trainer
        self._root = None if dirpath is None else runs.locate(dirpath)
        self._resume = arguments.flag("resume", resume)
        self._resume_lr = settings.check_rate("resume_lr", resume_lr)
        self._trial: Any = None
        self._training: GuardedTraining | None = None
        self._renew()  # which gates the saves that come ahead of training
        Patches(lasting=True).wrap(trainer, _compat.TRAIN, self._around_train)

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count, as they do in `global_step`."""
        return self._training.guard.step if self._training else 0

    @property
    def last_incident(self) -> Incident | None:
        """The last attempt's incident, from `on_optimizer_step` on. None if it was healthy."""
        return self._training.guard.last_incident if self._training else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_training": None}

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        training = self._training
        if training is None or not training.is_open:
            raise RuntimeError(
                "This LastGood is not the one that guards the run. Make one for each Trainer, "
                "add only that, and start the run with `trainer.train()`."
            )
        if training.run.state.status is not RunStatus.NEW:
            # `auto_find_batch_size` begins again after it has run out of memory.
            earlier = training
            training = self._renew()
            training.open()
            training.resumed_from = earlier.resumed_from
            training.path_was_given = earlier.path_was_given
            training.ignore_keys = earlier.ignore_keys
        training.start()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """A run that has made no epoch, or has been pruned, has not yet been finished."""
        if self._training:
            self._training.finish()

    def _renew(self) -> GuardedTraining:
        trainer = self._trainer
        setups.require_supported(trainer)
        if self._training:
            self._training.close()
        output = _compat.run_folder(trainer, self._trial)
        root = self._root or runs.locate(output) / "lastgood"
        if self._root and self._trial is not None:
            root /= output.name
        self._training = GuardedTraining(root, self._options, trainer, self._trial, self._resume_lr)
        return self._training

    def _around_train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No hook tells a callback of an exception, or lets it choose the checkpoint."""
        if not any(callback is self for callback in _compat.callbacks(self._trainer)):
            return train(*args, **kwargs)
        given = dict(zip((_CHECKPOINT, "trial", _IGNORE_KEYS), args, strict=False)) | kwargs
        checkpoint = given.get(_CHECKPOINT)
        self._trial = given.get("trial")
        training = self._renew()
        training.ignore_keys = given.get(_IGNORE_KEYS)
        try:
            training.open()
            with ExitStack() as stack:
                stack.enter_context(Patches()).wrap(self._trainer, _compat.LOG, self._around_log)
                # A search numbers its trials from 0 each time, with other hyper-parameters.
                if self._resume and not checkpoint and self._trial is None:
                    found = training.run.directory.resume_point()
                    checkpoint = found.path if found else None
                    training.path_was_given = False
                if "://" in str(checkpoint):
                    checkpoint = str(stack.enter_context(runs.locate(checkpoint).fetched()))
                if checkpoint and args:
                    args = (checkpoint, *args[1:])
                elif checkpoint:
                    kwargs[_CHECKPOINT] = checkpoint
                output = train(*args, **kwargs)
        except BaseException as error:
            (self._training or training).on_exception(error)
            if isinstance(error, TrainingHalted) and self._is_in_optuna_search:
                return self._fail_trial()
            raise
        finally:
            (self._training or training).close()
        if failure := (self._training or training).failed_save:
            raise failure
        if isinstance(output, TrainOutput) and "train_loss" in output.metrics:
            return output._replace(training_loss=output.metrics["train_loss"])
        return output

    def _around_log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        assert self._training is not None
        self._training.around_log(log, *args, **kwargs)

    @property
    def _is_in_optuna_search(self) -> bool:
        """The other backends go on by themselves after a trial that raises."""
        return self._trial is not None and self._trainer.hp_search_backend == HPSearchBackend.OPTUNA

    def _fail_trial(self) -> TrainOutput:
        """Optuna counts a trial as failed if its objective is NaN, and goes on to the next."""
        trainer: Any = self._trainer
        trainer.objective = math.nan
        trainer.is_in_train = False
        return TrainOutput(trainer.state.global_step, math.nan, {})
