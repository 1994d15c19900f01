"""Shows in a run's first steps that it can be resumed, while a refusal still costs nothing."""

import time
from contextlib import suppress

from lastgood.core import display
from lastgood.core.errors import CannotResume, SaveFailed, cause_of_failure, system_error
from lastgood.runtime import save_schedule
from lastgood.runtime.checkpoint_writer import write_checkpoint
from lastgood.runtime.context import RunPart
from lastgood.runtime.distributed import Communicator
from lastgood.storage import checkpoint, layout, stage
from lastgood.storage.folder import Folder


class ResumeProof(RunPart):
    """Writes a trial checkpoint as a save does, reads it back as a resume does, and removes it.

    The trial leaves out the values of large tensors, so its cost does not grow with the state. If
    it fails, it is made again in full, and only that can refuse a run.
    """

    _healthy_steps: int | None = None  # in the state that was read back

    def reset(self) -> None:
        """Call at each start or resume: the program or the folder may have changed."""
        self._healthy_steps = None

    @property
    def has_passed(self) -> bool:
        return self._healthy_steps is not None

    def is_due(self, steps_ahead: int = 0) -> bool:
        """It is made again after the first update, which gives an optimizer its state."""
        has_updated = self._run.healthy_steps + steps_ahead > 0
        is_open = not self.has_passed or (self._healthy_steps == 0 and has_updated)
        return is_open and self._directory.run is not None

    def make(self) -> None:
        """Raises `SaveFailed` for storage that stays out of order, and else `CannotResume`."""
        error = self._try(abridged=True)
        for pause in (0.0, *save_schedule.RETRY_PAUSES_S) if error else ():
            time.sleep(pause)
            error = self._try(abridged=False)
            if not (error and self._is_worth_repeating(error)):
                break
        if error:
            raise self._refusal(error) from error
        self._healthy_steps = self._run.healthy_steps

    def _try(self, abridged: bool) -> Exception | None:
        comm = self._comm
        assert self._directory.run is not None
        scratch = self._directory.run / comm.on_rank_zero(layout.new_temp_file)
        try:
            self._round_trip(abridged, scratch)
        except Exception as error:
            return error
        finally:
            with suppress(OSError):
                if comm.is_rank_zero:
                    stage.discard_temporary(scratch)
        return None

    def _round_trip(self, abridged: bool, scratch: Folder) -> None:
        comm = self._comm
        prepare = self._checkpoint_io.prepare_trial
        trial = comm.on_each_rank(lambda: prepare(self._guard_state(), abridged))
        target = checkpoint.named(scratch, 0, self._run.step)
        if trial.save.owner:
            write_checkpoint(target, "trial", trial.save, comm)
        else:
            comm.on_rank_zero(lambda: write_checkpoint(target, "trial", trial.save, Communicator()))
        entry = self._directory.verify(target)

        def read_back() -> None:
            with target.folder.fetched() as folder:
                trial.read_back(folder / entry)

        comm.on_all_ranks(read_back)

    def _is_worth_repeating(self, error: Exception) -> bool:
        is_outage = self._comm.on_rank_zero(lambda: system_error(error) is not None)
        return is_outage and not self._directory.is_lost()

    def _refusal(self, error: Exception) -> Exception:
        root = self._directory.root
        if system_error(error):
            return SaveFailed(
                f"lastgood cannot write checkpoints to {root}: {cause_of_failure(error)}. Make "
                "room or mend the storage, or choose another `dirpath`."
            )
        cause = str(error)
        if not isinstance(error, CannotResume):
            cause = (
                f"{type(error).__name__}: {cause.rstrip('.')}. Keep the state to arrays and plain "
                "values that the framework can save and load, in a `dirpath` that all ranks share."
            )
        return CannotResume(
            display.lines(f"This run could not be resumed from {root}, as a trial shows. {cause}")
        )
