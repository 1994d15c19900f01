"""The name of every file and folder that a run writes, and the patterns that find them again.

The manifest is written last, and commits a checkpoint. On a filesystem the files go to a hidden
folder, which is synced and renamed. An object store renames nothing: there `unfinished` goes first
and is deleted after the manifest. A removal first turns the manifest into `retired.json`. The next
run clears what a crash has left of these.

Each of the guard's own formats has its version in a field, `format`. `schema.py` has every key.

manifest.json     `step`, `reason`, `time`; `entry`, the file to open; each file's size and SHA-256;
                  and `sha256`, of the other fields as JSON with sorted keys.
incidents.jsonl   An incident on each line, whose `batch` is a path from the run's folder. If a
                  resume repeats one, the later line stands.
history.ndjson    Lines of `first` and `columns`, the statistics of healthy attempts in a row; or of
                  `step`, `steps` and `norms`, the weights' on the way to a rollback or a halt. In
                  an object store, both files of lines go on in `NAME.2.SUFFIX` every 256 KiB.
failed-step-*     From `torch.save` or `numpy.savez`. A run keeps 20, and those of its halts.
passed.json       For the user's last four saves: the step, and either the path and checksums, or
                  the state's digest and the guard's part.
left-pass.json    `place`: the attempts, the pass and the batches drawn where a loop last broke off.
state.ckpt        Lightning's, with the guard's part in `["callbacks"]["LastGood"]`.
checkpoint-N/     A Trainer's folder, with the guard's part in `lastgood.json`. What the Trainer
                  leaves out for process N is in `lastgood-rank-N.pt` (weights and buffers),
                  `-loader-N.pt` (its loader's random states) and `-beside-N.pt` (other modules).
state.pt          `model`, `optimizer`, `extra`; `params`, the optimized weights outside of any
                  module; and the guard's part, `lastgood`.
shards/           From `torch.distributed.checkpoint`, with dotted names. So is a sharded
                  `state.ckpt/`. All else is in `meta.pt`.
state/            From Orbax's `StandardSave`. A bare array is under "state". If dots in keys make
                  two names alike, it is one flat dict, and the second is `name#2`.
guard.json        The guard's part, each leaf's shape and type, and any count of `replicas`.
local-N.npz       The leaves that JAX process N has by itself, and that differ from process 0's.

The guard's part has each rank's place in the data, what of its state differs from rank 0's, the
count of attempts, the ladder, the spike statistics, the exempt infinities and the hyper-parameters.
"""

import hashlib
import re
import secrets

# In `dirpath`.
LOCK = ".lock"
UNDER_WAY = ".under-way"  # the step that the live process, and any that have died, have come to
LOGGER_TAG = ".logger"  # in Lightning's default folder: the logger version that it belongs to
# The random part tells a checkpoint's own run from the first run in some other folder.
RUN = re.compile(r"run-(\d+)-[0-9a-f]{8}")

# In a run's folder.
JOURNAL = "incidents.jsonl"
HISTORY = "history.ndjson"
REPORT = "report.html"
ENDING = "ending.json"  # how the run ended, if no checkpoint of its last step says so
LEFT_PASS = "left-pass.json"
ABANDONED = "abandoned"  # marks a run with no checkpoint, after which an older one was resumed
FOLDER_MARK = ".lastgood"  # makes a folder exist in an object store
PASSED = "passed.json"  # the newest checkpoints of the user's own that the guard has let through
# Failing batches are training data. Hugging Face's client uploads no folder of this name, at any
# depth, and Git passes over it by the ignore file that it is given.
PRIVATE = ".cache/huggingface"
GIT_IGNORE = ".gitignore"
FAILED_BATCH = re.compile(r"failed-step-.*\.batch", re.DOTALL)
CHECKPOINT = re.compile(r"checkpoint-(\d+)-step-(\d+)")
STAGED_CHECKPOINT = re.compile(rf"\.({CHECKPOINT.pattern})\.tmp")
TEMP_SUFFIX = ".lastgood-tmp"
TEMP_FILE = re.compile(r"\.[0-9a-f]{12}" + re.escape(TEMP_SUFFIX))

# In a checkpoint's folder.
MANIFEST = "manifest.json"
RETIRED = "retired.json"  # the manifest of a checkpoint that is being removed
UNFINISHED = "unfinished"  # marks an upload that is under way
LIGHTNING_ENTRY = "state.ckpt"
TORCH_ENTRY = "state.pt"
TORCH_SHARDED_ENTRY = "shards"
SHARDED_REST = "meta.pt"  # Lightning's name for all that is not in the shards
TRAINER_ENTRY = re.compile(r"checkpoint-\d+")  # a folder of Hugging Face's Trainer
TRAINER_NOTES = "lastgood.json"  # in that folder
TRAINER_OWN = re.compile(r"lastgood-(?:rank|loader|beside)-(\d+)\.pt")  # in there too
FLAX_ENTRY = "state"
FLAX_NOTES = "guard.json"
FLAX_LOCAL_LEAVES = re.compile(r"local-(\d+)\.npz")


def is_hidden(name: str) -> bool:
    """Whether it is a name under which the guard writes what is not yet whole."""
    return bool(TEMP_FILE.fullmatch(name) or STAGED_CHECKPOINT.fullmatch(name))


def is_mark(name: str) -> bool:
    """Whether it is a file by which the guard keeps its own books."""
    marks = (LOCK, UNDER_WAY, MANIFEST, RETIRED, UNFINISHED)
    return name in marks or name.startswith(lock_takeover(""))


def lock_takeover(token: str) -> str:
    """The object that gives its maker the right to replace the dead lease with that token."""
    return f"{LOCK}-{token}"


def new_run(number: int) -> str:
    return f"run-{number:04d}-{secrets.token_hex(4)}"


def failed_batch(step: int, rank: int | None) -> str:
    """`rank` is None in a run with one process."""
    suffix = "" if rank is None else f"-rank-{rank}"
    return f"failed-step-{step}{suffix}.batch"


def checkpoint(number: int, step: int) -> str:
    return f"checkpoint-{number:06d}-step-{step}"


def staged_checkpoint(name: str) -> str:
    return f".{name}.tmp"


def new_temp_file() -> str:
    return f".{secrets.token_hex(6)}{TEMP_SUFFIX}"


def agreed_temp_file(token: str, target: str) -> str:
    """The same in all processes that have `token`, and another for each `target`."""
    digest = hashlib.sha256(ascii((token, target)).encode()).hexdigest()
    return f".{digest[:12]}{TEMP_SUFFIX}"


def trainer_own(rank: int, part: str) -> str:
    return f"lastgood-{part}-{rank}.pt"


def trainer_entry(global_step: int) -> str:
    return f"checkpoint-{global_step}"


def flax_local_leaves(rank: int) -> str:
    return f"local-{rank}.npz"
