"""Tells a run that a trainer's callback has finished from one that was only interrupted."""

from collections.abc import Sequence

from lastgood.runtime.distributed import Communicator
from lastgood.storage.schema import EarlyStop


def still_holds(
    stop: EarlyStop | None, limits: Sequence[float | None], path_was_given: bool, comm: Communicator
) -> bool:
    """Whether a resumed run is finished, though it has not reached its `limits`.

    Other limits ask for more training. So does a checkpoint that the user has named, if the stop
    was no verdict on an evaluation, but perhaps the end of a job's time.
    """
    if stop is None or stop["limits"] != list(limits):
        return False
    if path_was_given and not stop["after_evaluation"]:
        return False
    comm.warn(
        "A callback had stopped this run, so it counts as finished. To go on with it, change its "
        "limit on epochs or steps%s.",
        "" if stop["after_evaluation"] else ", or pass lastgood.latest(...) as the checkpoint",
    )
    return True
