import gc
import logging
import os
import signal
import sys

import pytest
from hypothesis import settings

from tests.support import DEVICE
from tests.versions import has

# Set before any framework loads, and inherited by the processes that tests start.
os.environ["JAX_PLATFORMS"] = "cpu" if DEVICE == "cpu" else f"{DEVICE},cpu"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
if DEVICE == "cpu":
    # Compiling is most of a JAX test's time, and these halve it. See `stock_compiler`.
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if has("jaxlib<0.11"):  # XLA aborts on a flag that it has dropped
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
else:
    # The tests compare bits.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for name in list(os.environ):
    if name.startswith(("SLURM_", "LSB_", "OMPI_", "PMI_", "TORCHELASTIC_", "KUBERNETES_", "TPU_")):
        del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    if DEVICE != "cpu":
        import torch

        torch.use_deterministic_algorithms(True, warn_only=True)


def pytest_runtest_logreport(report):
    """A GPU is often lent for less time than the tests take, so a failure is shown at once."""
    if report.failed and DEVICE != "cpu":
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_collection_finish():
    """Or every full collection would walk all that the frameworks have imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def brisk_retries(monkeypatch):
    """A first or last save that fails is tried as often as ever, with no wait."""
    monkeypatch.setattr("lastgood.runtime.save_schedule.RETRY_PAUSES_S", (0.0,) * 5)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings for the whole process."""
    yield
    state = sys.modules.get("accelerate.state")
    if state:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def stock_compiler(monkeypatch):
    """The processes that the test starts compile as a user's do."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)


@pytest.fixture
def said(caplog):
    """A function that gives the warnings and errors logged so far which hold a text."""

    def messages(text=""):
        ours = (r for r in caplog.records if r.name == "lastgood" and r.levelno >= logging.WARNING)
        return [record.getMessage() for record in ours if text in record.getMessage()]

    return messages


@pytest.fixture(autouse=True)
def signal_handlers():
    """A Trainer that fails at its start leaves its handlers behind, for the next test to meet."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        if handler is not None:
            signal.signal(number, handler)
