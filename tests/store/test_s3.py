"""Object storage, against moto's S3 server on loopback, behind a relay that can cut uploads."""

import itertools
import json
import logging
import socket
import socketserver
import threading
import time
from contextlib import suppress

import fsspec
import pytest
import torch
from moto.server import ThreadedMotoServer

import lastgood
from lastgood.flax import Guard
from lastgood.runtime import save_schedule
from lastgood.storage import lines, lock
from tests.run.support import in_flax, in_lightning, in_torch
from tests.support import actions
from tests.torch.support import pushed

pytestmark = pytest.mark.slow

NAMES = itertools.count()


class Relay(socketserver.ThreadingTCPServer):
    """Drops a connection halfway through a request whose first line holds `cut`."""

    daemon_threads = True
    cut, drops = None, 0

    def finish_request(self, client, address):
        def answer():
            with suppress(OSError):
                while chunk := server.recv(2**16):
                    client.sendall(chunk)
                client.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(self.target) as server, suppress(OSError):
            threading.Thread(target=answer, daemon=True).start()
            doomed = False
            while chunk := client.recv(2**16):
                head = chunk.startswith((b"PUT ", b"GET "))
                doomed = self.cut and self.cut(chunk.partition(b"\r\n")[0]) if head else doomed
                if doomed and (not head or chunk.startswith(b"GET ")):
                    server.sendall(chunk[: len(chunk) // 2])
                    self.drops += 1
                    break
                server.sendall(chunk)
            server.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def relay():
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with Relay(("127.0.0.1", 0), None) as relay, pytest.MonkeyPatch.context() as patched:
        relay.target = server.get_host_and_port()
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        options = {
            "endpoint_url": f"http://127.0.0.1:{relay.server_address[1]}",
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}, "proxies": {}},
        }
        patched.setitem(fsspec.config.conf, "s3", options)
        patched.setattr("s3fs.S3FileSystem.retries", 1)
        # moto's buckets outlive its server, and a worker may come to this module twice.
        fsspec.filesystem("s3").makedirs("runs", exist_ok=True)
        yield relay
        relay.shutdown()
    server.stop()


@pytest.fixture
def url(relay):
    relay.cut, relay.drops = None, 0
    return f"s3://runs/a {next(NAMES)}"


def objects(url):
    system = fsspec.filesystem("s3")
    system.invalidate_cache()
    return system.find(url)


def checkpoints(url):
    return sorted({name.split("/")[3] for name in objects(url) if "/checkpoint-" in name})


@pytest.mark.parametrize("run", [in_torch, in_lightning, in_flax])
def test_a_run_skips_rotates_resumes_and_rolls_back(run, url):
    assert (lastgood.latest(url), lastgood.incidents(url)) == (None, [])
    pushes = [1.0, -1.0] + [1.0] * 118
    assert run(url, pushes, every_n_train_steps=40, keep=1) == 119
    assert len(checkpoints(url)) == 2
    assert lastgood.latest(url).startswith(f"{url}/run-0001-")
    assert run(url, pushes + [-1.0] * 6 + [1.0], diagnose=False) == 1.25
    assert actions(url)[0::6] == [(1, "skip"), (125, "rollback")]
    assert fsspec.filesystem("s3").exists(lastgood.incidents(url)[0].batch)


@pytest.mark.parametrize(("run", "part"), [(in_torch, b"state.pt"), (in_flax, b"/d/")])
@pytest.mark.parametrize("manifest", [False, True])
def test_a_connection_dropped_in_mid_upload_commits_nothing(run, part, manifest, url, relay, said):
    run(url, [1.0] * 2)
    before, part = objects(url), b"manifest.json" if manifest else part
    relay.cut = lambda line: line.startswith(b"PUT") and part in line and b"-tmp" not in line
    with pytest.raises(OSError, match="last state could not be saved"):
        run(url, [1.0] * 4, every_n_train_steps=3, keep=1)
    assert (relay.drops >= 7, len(said("Could not save"))) == (True, 7)
    assert objects(url) == before
    relay.cut = None
    assert run(url, [100.0] * 3) == 102


def test_a_large_file_goes_up_in_parts_and_a_dropped_part_commits_nothing(url, relay, monkeypatch):
    monkeypatch.setattr(save_schedule, "RETRY_PAUSES_S", ())
    relay.cut = lambda request: b"partNumber=2" in request
    with pytest.raises(OSError, match="last state could not be saved"):
        pushed(url, [1.0], size=28_000_000, policy=lastgood.Policy(spikes=False))
    assert (relay.drops > 0, lastgood.latest(url)) == (True, None)


def test_what_a_kill_leaves_is_no_checkpoint_and_is_cleared(url, said):
    in_torch(url, [1.0] * 2)
    system, run = fsspec.filesystem("s3"), lastgood.latest(url).rsplit("/", 2)[0]
    for name in ("unfinished", "state.pt"):
        system.pipe(f"{run}/checkpoint-000002-step-9/{name}", b"half")
    assert in_torch(url, [100.0] * 3) == 102
    assert checkpoints(url) == ["checkpoint-000001-step-2", "checkpoint-000002-step-3"]
    assert not said()


def test_damage_falls_back_but_an_outage_raises(url, relay, said):
    in_torch(url, [1.0] * 4, every_n_train_steps=2)
    relay.cut = lambda request: b"step-4/state.pt" in request
    with pytest.raises(OSError, match="cannot be reached"):
        lastgood.latest(url)
    relay.cut = None
    fsspec.filesystem("s3").pipe(lastgood.latest(url), b"other")
    with fsspec.open(lastgood.latest(url)) as file:
        assert torch.load(file)["model"]["weight"][0, 0] == 2
    assert len(said("damaged")) == 1


def test_a_long_journal_is_kept_in_segments(url, monkeypatch):
    monkeypatch.setattr(lines, "_SEGMENT", 100)
    in_torch(url, [1.0, 1.0, 1.0, -1.0] * 11, diagnose=False)
    assert actions(url) == [(step, "skip") for step in range(3, 44, 4)]
    assert sum("incidents." in name for name in objects(url)) == 11


def test_a_missing_bucket_fails_before_the_first_step(url):
    with pytest.raises(OSError, match="cannot write checkpoints to s3://absent/a"):
        in_torch("s3://absent/a", [1.0])


def test_a_run_on_another_machine_keeps_others_out_only_while_it_lives(url, monkeypatch):
    monkeypatch.setattr(lock, "BEAT", 0.4)
    system, dead = fsspec.filesystem("s3"), threading.Event()

    def beat():
        system.pipe(f"{url}/.lock", json.dumps({"host": "other", "time": time.time()}).encode())

    def live():
        while not dead.wait(0.1):
            beat()

    beat()
    other = threading.Thread(target=live)
    other.start()
    try:
        with pytest.raises(RuntimeError, match="another live run, on other"):
            Guard(url)
    finally:
        dead.set()
        other.join()
    assert in_torch(url, [1.0]) == 1
    assert not any(name.endswith(".lock") for name in objects(url))


@pytest.mark.parametrize("run", [in_torch, in_lightning, in_flax])
def test_any_other_fsspec_url_works(run):
    url = f"memory://runs/{next(NAMES)}"
    run(url, [1.0, -1.0, 1.0, 1.0], every_n_train_steps=1, keep=1)
    assert (run(url, [100.0] * 5), actions(url)) == (103, [(1, "skip")])
