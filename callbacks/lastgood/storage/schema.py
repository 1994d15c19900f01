"""The stored keys of format 1.

Users' folders hold these keys, so none is ever renamed or given another meaning. A key may be
added if older files can be read without it. The journal's keys are the fields of the public
`Incident`, `Origin` and `BadTensor`, and the file names are in `layout.py`.
"""

from typing import Any, Final, Literal, NotRequired, TypedDict

FORMAT: Final = 1

# The run's folder.


class FileDigest(TypedDict):
    bytes: int
    sha256: str


class Manifest(TypedDict):
    """Commits a checkpoint. `entry` is the file to open, and `sha256` covers the other keys."""

    format: int
    step: int
    reason: str
    time: float
    entry: str
    files: dict[str, FileDigest]
    sha256: NotRequired[str]


class Ending(TypedDict):
    """Why the run ended after `step` attempts. `checkpoint` is the number of its last commit."""

    format: int
    step: int
    reason: str
    checkpoint: int


class PassedFiles(TypedDict):
    """A trainer's own checkpoint. The names of its `files` count from the parent of `path`."""

    path: str  # from the run's folder on, if that is local
    files: dict[str, FileDigest]


class PassedSave(TypedDict, total=False):
    """A save of the user's after `step` attempts, and after the guard's checkpoint `after`.

    A trainer's has the guard's part in it, and is `stored` at a known place. A loop's has not, and
    is known again by the `digest` of the state that the loop loads from it.
    """

    step: int
    after: int
    time: float
    stored: PassedFiles
    digest: int
    notes: str  # the guard's part: `FlaxNotes` as JSON, or a `TorchCheckpoint` in base64


class LeftPass(TypedDict):
    """The attempts, the pass and its batches at which a loop has left that pass, or None."""

    format: int
    place: list[int] | None


class PassedSaves(TypedDict):
    format: int
    saves: list[PassedSave]


# In a line of the journal: a token for the start or resume of the run that wrote it.
JOURNAL_START: Final = "start"


class StepsLine(TypedDict):
    """A line of the history: "loss", "gradient" and "weights" of healthy steps from `first` on."""

    first: int
    columns: dict[str, list[float | None]]


class NormsLine(TypedDict):
    """A line of the history: each weight's norm at `steps`, ahead of the incident at `step`."""

    step: int
    steps: list[int]
    norms: dict[str, list[float | None]]


# The guard's own state, which is the same in every framework's checkpoint.


class StoredSpikes(TypedDict):
    """The keys of the statistics are their names in `core/stats.py`."""

    usual: dict[str, float]  # the highest level that each statistic has held
    block: list[dict[str, float]]  # the steps of the unfinished block


class StoredCollapse(TypedDict):
    start: float  # the first level of the loss
    best: float  # the lowest level since
    losses: list[float]
    levels: list[float]
    sizes: list[float]  # the weights' mean norm after each block
    doubt: int  # blocks since the last good level
    bad: int  # of those, the latest ones in a row that were bad
    found: str | None  # the evidence of a collapse


class StoredMonitor(TypedDict):
    spikes: StoredSpikes
    collapse: StoredCollapse
    losses: list[float]  # of the unfinished block
    steps: int  # in the unfinished block
    from_zero: NotRequired[list[str]]  # the matrices that began at zero


class StoredEscalation(TypedDict):
    streak: int  # bad steps in a row
    recent: list[list[Any]]  # [step, batch at fault, undone, kind]; with no kind, "nonfinite"
    rollbacks: int
    healthy_since_rollback: int
    succeeded: bool  # whether any step has been healthy
    lr_scale: float
    patience: int  # healthy steps after which `lr_scale` doubles
    raised: bool  # whether `lr_scale` last went up
    failed_updates: NotRequired[list[str]]  # an optimizer's name for each since its last good one


class StoredCounts(TypedDict):
    skip: int
    rollback: int
    halt: int
    refuse_save: int


class StoredInfinities(TypedDict):
    """The infinities that one tensor began with."""

    shape: list[int]  # the tensor's, and then an axis over its real and imaginary parts
    signs: str  # 1, -1 or 0 for each value, as int8, compressed with zlib, in base64


class StoredGuard(TypedDict):
    format: int
    run: str  # the name of the run's folder
    step: int  # attempts so far
    progress: int  # the healthy steps that went into this state
    trend: StoredMonitor
    ladder: StoredEscalation
    counts: StoredCounts
    lineage: list[list[Any]]  # [number, progress, confirmed] of this checkpoint and its ancestors
    infinities: dict[str, StoredInfinities]
    ignore: list[str]
    settings: NotRequired[dict[str, Any]]  # the hyper-parameters in force, as plain values by name


# Plain PyTorch.


class StoredRng(TypedDict):
    """An accelerator's generator goes under the device's type, such as "cuda".

    Attributes:
        other_devices: The generators of the further devices of that type, counting on from it.
        loader_parts: The other generators that a loader draws from, and the states of its parts
            that are in `extra`, by their paths in it.
    """

    python: Any
    numpy: Any
    torch: Any
    generators: list[Any]
    other_devices: NotRequired[list[Any]]
    loader_parts: NotRequired[dict[str, Any]]


class StoredPassDraws(TypedDict):
    """The states of random streams around the start of one pass, as text, by their names."""

    index: int
    ahead: dict[str, str]  # after the pass before, of those that the loop has then drawn from
    start: dict[str, str]  # as this one began


# What a loop had done of its own work after the last step: all of it up to the next batch, all
# of it up to its end, or an unknown part.
LoopStage = Literal["next batch", "ended", "interrupted"]


# The parts of one rank's state that differ from rank 0's: [the keys that lead to it, its value].
OwnParts = list[list[Any]]


class TorchRank(TypedDict):
    used: tuple[int, int] | None  # the pass over the data, and the batches used in it
    rng: StoredRng
    rng_at_pass: StoredRng | None  # when that pass began
    sources: dict[str, Any]  # its loaders and generators. Rank 0's are in `extra`
    passes: NotRequired[list[list[int]]]  # the earlier ones: [batches, cut short, passes in a row]
    draws: NotRequired[list[StoredPassDraws]]
    extra_at_pass: NotRequired[dict[str, int]]  # the digests of its small parts when the pass began
    loop: NotRequired[LoopStage]
    own: NotRequired[OwnParts]


class TorchNotes(TypedDict):
    format: int
    guard: StoredGuard
    ranks: list[TorchRank]
    overdue: list[str]  # the schedulers in `extra` that the loop had yet to step


class TorchCheckpoint(TypedDict):
    model: dict[str, Any]
    optimizer: dict[str, Any] | list[dict[str, Any]]
    extra: dict[str, Any]
    params: list[Any]  # optimized weights that are in no module
    lastgood: NotRequired[TorchNotes]


class ShardedTensorMark(TypedDict):
    """Stands in a `TorchCheckpoint` for a tensor that is in the shards."""

    in_shards: list[Any]  # the keys that lead to it
    shape: Any
    dtype: Any


class TorchFailedBatch(TypedDict):
    format: int
    batch: Any
    rng: StoredRng
    batch_idx: NotRequired[int]  # Lightning's
    autocast: NotRequired[list[str]]  # the device type and dtype, if set outside of the step


# Lightning and Hugging Face's Trainer.


class EarlyStop(TypedDict):
    """A callback has ended the run ahead of its limits."""

    limits: list[float | None]  # on epochs and on steps
    after_evaluation: bool  # and not in a step's own hooks, as for lack of time


# Lightning.

LIGHTNING_STATE_KEY: Final = "LastGood"  # among a checkpoint's "callbacks"

# What of the fit loop was done when a checkpoint was taken.
ResumeStage = Literal["batch", "validated", "between", "epoch"]


class LoggerTag(TypedDict):
    """The logger version whose fit last used a default folder."""

    format: int
    name: str
    version: str
    automatic: bool  # whether the logger seems to have chosen the version by itself
    limits: list[int | None]  # the Trainer's `max_epochs` and `max_steps`
    time: float
    trial: NotRequired[dict[str, Any]]  # the hyper-parameters, and the seed if one was set


class StoredEpoch(TypedDict, total=False):
    started: StoredRng  # when the loaders were started
    new_workers: bool  # whether their workers started then too
    fetching: StoredRng  # when the first batch was asked for
    first: int | None  # a checksum of that batch


class StoredGathered(TypedDict):
    """A module's plain attributes, such as a list of its steps' outputs."""

    values: dict[str, bytes]  # by attribute, from `torch.save`
    on_device: dict[str, list[bool]]  # for each tensor in them
    is_whole: bool


class StoredLogged(TypedDict):
    """It has `calls` only if the epoch has no batch left."""

    monitored: dict[str, Any]  # `trainer.callback_metrics`
    sums: dict[str, dict[str, Any]]  # the epoch's running sums of `self.log`
    metrics: dict[str, dict[str, Any]]  # the states of torchmetrics modules
    calls: NotRequired[dict[str, dict[str, Any]]]  # the arguments of `self.log`
    gathered: NotRequired[StoredGathered]


class StoredPosition(TypedDict, total=False):
    """With a `stage` of None, there is no exact resume and no other key."""

    stage: ResumeStage | None
    rejected: bool  # whether the last step was
    rng: StoredRng
    epoch: StoredEpoch
    epoch_complete: bool
    reloaded: int  # the epoch in which the loaders were last made
    prefetched: bytes | None  # the batches fetched ahead, from `torch.save`
    logged: bytes | None  # a `StoredLogged`, from `torch.save`
    switches: dict[str, Any]  # what hooks have changed in the model, by attribute
    pending: int  # a digest of the gradients that no update has used yet
    gradients: dict[str, Any]  # those, by optimizer and weight. Only rank 0 has them


class LightningRank(TypedDict):
    position: StoredPosition
    loaders: NotRequired[list[Any]]  # rank 0's are in Lightning's own part
    own: NotRequired[OwnParts]  # of the module's buffers


class LightningNotes(TypedDict):
    format: int
    guard: StoredGuard
    processes: int
    ranks: list[LightningRank]
    blank: list[int]  # the optimizers that had no state yet
    stopped: NotRequired[EarlyStop]


# Flax. A failed batch is an `.npz` file with `format` and an array for each leaf.


class StoredLeaf(TypedDict):
    kind: Literal["jax", "numpy", "python"]
    shape: list[int]
    dtype: str
    weak: bool
    first_dtype: str | None  # before the first step
    local: NotRequired[bool]  # each process has one of its own


class GrownState(TypedDict):
    start: list[Any]  # the name and shape of each leaf that `restore` was given
    form: Any  # the saved tree without its arrays, as `flax/codec.py` encodes it


class FlaxNotes(TypedDict):
    format: int
    leaves: dict[str, StoredLeaf]
    guard: StoredGuard
    used: list[Any]  # for each process, as in `TorchRank`
    extra: NotRequired[list[dict[str, Any]]]  # for each process, as `flax/codec.py` encodes it
    texts: NotRequired[dict[str, str]]  # the leaves that are strings
    literals: NotRequired[dict[str, str]]  # other leaves that are values, but no numbers for Orbax
    passes: NotRequired[list[list[list[int]]]]  # for each process, as in `TorchRank`
    draws: NotRequired[list[list[StoredPassDraws]]]  # for each process
    loop: NotRequired[LoopStage]
    replicas: NotRequired[int]  # that the loop has made of the state, along each leaf's first axis
    grown: NotRequired[GrownState]  # if its leaves are no longer those at the start


# Hugging Face's Trainer.


class TrainerNotes(TypedDict):
    format: int
    guard: StoredGuard
    processes: int
    stopped: NotRequired[EarlyStop]


class TrainerOwn(TypedDict):
    """A part that the Trainer leaves out, such as a rank's own buffers."""

    format: int
    own: OwnParts
