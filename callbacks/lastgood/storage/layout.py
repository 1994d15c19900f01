"""The name of every file and folder that a run writes, and the patterns that find them again."""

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
TRAINER_OWN = re.compile(r"lastgood-rank-(\d+)\.pt")  # in there too: what the Trainer leaves out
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


def trainer_own(rank: int) -> str:
    return f"lastgood-rank-{rank}.pt"


def trainer_entry(global_step: int) -> str:
    return f"checkpoint-{global_step}"


def flax_local_leaves(rank: int) -> str:
    return f"local-{rank}.npz"
