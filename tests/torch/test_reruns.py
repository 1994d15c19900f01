"""A rerun starts from the state before the step and leaves no trace, or it is not made."""

import contextvars
import gc
import itertools
import math
import queue
import random
import threading
import types
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import lastgood
from lastgood.torch import Guard
from tests.support import actions, unseen

BAD = 12
COUNT = 0
KEPT_ALIVE = []


def train(folder, jitter, steps=20, bad=(BAD,), odd=(), extra=None, **options):
    """`jitter()` gives each step a number. Returns the weights. With no folder, no guard."""
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    data = torch.randn(steps, 8, 4)
    data[list(odd), 0, 0] = 5  # which gives a loss that raises a doubt

    def step(x):
        number = jitter()
        target = 0.1 * x.sum(1, keepdim=True) + 9 * (x[0, 0] == 5)
        optimizer.zero_grad()
        (model(x + 0.01 * number) - target).square().mean().backward()
        if folder or x.isfinite().all():
            optimizer.step()

    data[list(bad), 2, 1] = math.nan
    if folder is None:
        for x in data:
            step(x)
        return model.weight.tolist()
    with Guard(folder, model, optimizer, extra=extra, **options) as guard:
        guarded = guard.wrap(step)
        for x in data:
            guarded(x)
    return model.weight.tolist()


def in_a_cell():
    count = 0

    def jitter():
        nonlocal count
        count += 1
        return count

    return jitter


def in_a_global():
    global COUNT
    COUNT = 0

    def jitter():
        global COUNT
        COUNT += 1
        return COUNT

    return jitter


def in_another_module():
    settings = types.ModuleType("settings")
    settings.__file__, settings.step = __file__, 0
    namespace = {"settings": settings}
    exec(
        compile("def jitter():\n settings.step += 1\n return settings.step", __file__, "exec"),
        namespace,
    )
    return namespace["jitter"]


def in_a_class():
    class Counter:
        count = 0

        def __call__(self):
            Counter.count += 1
            return self.count

    return Counter()


def in_slots():
    @dataclass(slots=True)
    class Meter:
        total: int = 0

        def add(self, amount):
            self.total += amount
            return self.total

    return partial(Meter().add, 1)


def in_a_default():
    def jitter(log=[]):  # noqa: B006
        log.append(len(log))
        return log[-1]

    return jitter


def on_the_function():
    def jitter():
        jitter.calls = getattr(jitter, "calls", 0) + 1
        return jitter.calls

    return jitter


def behind_a_decorator():
    return torch.no_grad()(in_a_cell())


def in_a_list_that_is_used_up():
    state = {"left": [], "made": 0}

    def jitter():
        if not state["left"]:
            state["made"] += 1
            state["left"] = [state["made"] * 3 + i for i in range(3)]
        return state["left"].pop()

    return jitter


def in_a_tensor(size=1):
    total = torch.zeros(size)
    return lambda: total.data[-1].add_(1).item()


def in_an_array():
    total = np.zeros(3)
    return lambda: np.add(total, 1, out=total)[0]


def in_generators():
    one, two, three = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    four = torch.Generator().manual_seed(0)
    return lambda: (
        one.random() + two.randn() + three.random() + torch.rand((), generator=four).item()
    )


def in_a_module_that_the_guard_was_not_given():
    torch.manual_seed(1)
    other = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(other.parameters(), 0.1)

    def jitter():
        other(torch.eye(2)).exp().sum().backward()  # its gradients add up
        optimizer.step()
        return (other[1].bias + other[1].running_mean).sum().item()

    return jitter


def in_bytes():
    log = bytearray()
    return lambda: log.append(0) or len(log)


def for_this_thread():
    own = threading.local()
    own.log = []
    return lambda: own.log.append(0) or len(own.log)


def behind_a_weak_proxy():
    jitter = in_a_class()
    KEPT_ALIVE.append(jitter)
    proxy = weakref.proxy(jitter)
    return lambda: proxy()


def under_a_lock():
    class Meter:
        def __init__(self):
            self.lock, self.count = threading.Lock(), 0

        def add(self):
            with self.lock:
                self.count += 1
                return self.count

    return Meter().add


def in_a_quasirandom_engine():
    engine = torch.quasirandom.SobolEngine(1)
    return lambda: engine.draw().item()


def in_a_loaders_generator():
    generator = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(range(99), shuffle=True, generator=generator)
    return lambda: next(iter(loader)).item()


REWOUND = [
    *(in_a_cell, in_a_global, in_another_module, in_a_class, in_slots, in_a_default),
    *(on_the_function, behind_a_decorator, in_a_list_that_is_used_up, in_a_tensor, in_an_array),
    *(in_generators, in_bytes, for_this_thread, behind_a_weak_proxy, under_a_lock),
    *(in_a_quasirandom_engine, in_a_loaders_generator),
]


def noting(jitter):
    """Also notes each number that a step or a rerun was given."""
    seen = unseen(numbers=[])

    def noted():
        seen.numbers.append(jitter())
        return seen.numbers[-1]

    return noted, seen


@pytest.mark.parametrize("make", REWOUND)
def test_a_diagnosis_meets_the_state_that_the_step_met_and_leaves_it_alone(make, tmp_path):
    plain, unguarded = noting(make())
    expected = train(None, plain)
    jitter, seen = noting(make())
    assert train(tmp_path, jitter) == expected
    reruns = len(seen.numbers) - len(unguarded.numbers)
    assert reruns > 0
    assert seen.numbers == [
        *unguarded.numbers[:BAD],
        *[seen.numbers[BAD]] * reruns,
        *unguarded.numbers[BAD:],
    ]
    assert actions(tmp_path) == [(BAD, "skip")]
    assert lastgood.incidents(tmp_path)[0].origin.rows == (2,)


@pytest.mark.parametrize("spikes", [True, "warn"])
@pytest.mark.parametrize(
    "make", [in_a_cell, in_generators, in_a_module_that_the_guard_was_not_given]
)
def test_probes_leave_a_healthy_run_as_it_is(make, spikes, tmp_path):
    options = {"steps": 70, "bad": (), "odd": (60,)}
    jitter, seen = noting(make())
    assert train(tmp_path, jitter, policy={"spikes": spikes}, **options) == train(
        None, make(), **options
    )
    assert len(seen.numbers) > 70
    assert actions(tmp_path) == []


def in_a_table_of_samples():
    table = {index: [] for index in range(5000)}
    return lambda: table[17].append(0) or len(table[17])


def in_a_huge_table():
    table = [0] * 300_000

    def jitter():
        table[17] += 1
        return table[17]

    return jitter


def in_an_array_of_objects():
    table = np.empty(2, object)
    table[0] = []
    return lambda: table[0].append(0) or len(table[0])


def in_a_data_set():
    class Prioritized(torch.utils.data.Dataset):
        def __init__(self):
            self.priorities = torch.zeros(9)

    data = Prioritized()
    return lambda: data.priorities[3].add_(1).item()


def in_a_context_variable():
    count = contextvars.ContextVar("count", default=0)
    return lambda: count.set(count.get() + 1) and count.get()


FAR = [in_a_table_of_samples, in_a_huge_table, in_an_array_of_objects, in_a_data_set]


@pytest.mark.parametrize("make", [*FAR, in_a_context_variable])
def test_state_that_is_not_worth_a_copy_at_each_step_is_still_put_back(make, tmp_path):
    assert train(tmp_path, make()) == train(None, make())
    assert lastgood.incidents(tmp_path)[0].origin.rows == (2,)


def test_a_tensor_too_large_for_every_step_is_still_put_back(tmp_path):
    assert train(tmp_path, in_a_tensor(2**24 + 1)) == train(None, in_a_tensor())
    assert actions(tmp_path) == [(BAD, "skip")]


def test_a_step_that_writes_to_a_huge_tensor_is_not_rerun(tmp_path, monkeypatch):
    monkeypatch.setattr("lastgood.runtime.inventory._MAX_COPIED", 0)
    monkeypatch.setattr("lastgood.runtime.inventory._MAX_DIGESTED", 0)
    assert train(tmp_path, in_a_tensor(100)) == train(None, in_a_tensor())
    assert "`total`, which is too large to copy" in lastgood.incidents(tmp_path)[0].diagnosis


def from_an_iterator():
    source = itertools.count()
    return lambda: next(source)


def from_a_generator_in_a_tuple():
    source = ((i for i in range(99)),)
    return lambda: next(source[0])


def from_a_bound_method():
    source = iter(range(99)).__next__
    return lambda: source()


def from_a_queue():
    source = queue.Queue()
    for number in range(99):
        source.put(number)
    return lambda: source.get_nowait()


def from_the_owner_of_a_thread():
    class Worker:
        def __init__(self):
            self.thread, self.count = threading.Thread(), 0

        def ask(self):
            self.count += 1
            return self.count

    source = Worker()
    return lambda: source.ask()


FENCED = [from_an_iterator, from_a_generator_in_a_tuple, from_a_bound_method, from_a_queue]


@pytest.mark.parametrize("make", [*FENCED, from_the_owner_of_a_thread])
def test_what_cannot_be_put_back_is_not_touched_and_the_log_says_why(make, tmp_path, said):
    options = {"steps": 70, "odd": (60,)}
    assert train(tmp_path, make(), **options) == train(None, make(), **options)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.action, incident.origin.rows) == ("skip", (2,))
    assert "the step uses `source`" in incident.diagnosis
    assert said("could not be run again for a probe: the step uses `source`")
    assert not said("hardware")


def test_an_iterator_that_the_step_leaves_alone_is_no_obstacle(tmp_path):
    holder = types.SimpleNamespace(unused=iter([1, 2]), number=1)
    train(tmp_path, lambda: holder.number)
    assert lastgood.incidents(tmp_path)[0].diagnosis is None
    assert next(holder.unused) == 1


def test_another_threads_work_during_a_rerun_is_kept(tmp_path):
    log, asked, done = [], threading.Semaphore(0), threading.Semaphore(0)
    hidden = unseen(asked=asked, done=done, calls=0)

    def work(log):
        while asked.acquire() and hidden_stop.acquire(blocking=False) is False:
            log.append(0)
            done.release()

    def jitter():
        hidden.asked.release()
        hidden.done.acquire()
        hidden.calls += 1
        return 0 if log is not None else 1

    hidden_stop = threading.Semaphore(0)
    thread = threading.Thread(target=work, args=[log])
    thread.start()
    try:
        train(tmp_path, jitter)
    finally:
        hidden_stop.release()
        asked.release()
        thread.join()
    assert len(log) == hidden.calls > 20


class Opaque:
    """Its state is where only its state dict shows it, as an extension's is."""

    def __init__(self, loads=True):
        self.hidden, self.loads = unseen(count=0), loads

    def __call__(self):
        self.hidden.count += 1
        return self.hidden.count

    def state_dict(self):
        return {"count": self.hidden.count}

    def load_state_dict(self, state):
        if self.loads:
            self.hidden.count = state["count"]


def test_an_object_in_extra_is_put_back_by_its_state_dict(tmp_path):
    jitter = Opaque()
    assert train(tmp_path, jitter, extra={"jitter": jitter}) == train(None, Opaque())


def test_a_rerun_that_has_left_a_trace_is_journaled_and_is_the_last(tmp_path):
    jitter = Opaque(loads=False)
    train(tmp_path, jitter, bad=(BAD, BAD + 3), extra={"jitter": jitter})
    warning, *skips = lastgood.incidents(tmp_path)
    assert warning.action == "warn"
    assert "has changed `jitter`" in warning.reason
    assert ["has changed `jitter`" in skip.diagnosis for skip in skips] == [True, True]
    assert jitter.hidden.count == 21


def test_hidden_state_ends_the_probes_and_is_not_taken_for_hardware(tmp_path, said):
    hidden = unseen(count=0)

    def jitter():
        hidden.count += 1
        return (
            math.nan if hidden.count == 66 else 3.0 * (hidden.count % 2) + 20 * (hidden.count == 62)
        )

    train(tmp_path, jitter, steps=70, bad=(), odd=(60,))
    assert len(said("has state that the guard cannot reach")) == 1
    assert "state that they could not restore" in lastgood.incidents(tmp_path)[-1].diagnosis
    assert not said("hardware")


def test_state_that_first_moves_in_the_bad_step_is_named_and_rewound_next_time(tmp_path, said):
    holder = types.SimpleNamespace(once=types.SimpleNamespace(count=0))

    def step(x):
        if x[0] > 0:
            holder.once.count += 1
        loss = model(x).sum() / (holder.once.count not in (1, 2) or x[0] <= 0)
        holder.once.count += 0 if x[0] <= 0 else 9 - 18 * (x[0] > 1).item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Guard(tmp_path, model, optimizer) as guard:
        guarded = guard.wrap(step)
        for value in [0.0] * 10 + [1.0, 0.0]:
            guarded(torch.tensor([value]))
        holder.once.count = 0
        guarded(torch.tensor([1.0]))
    first, second = lastgood.incidents(tmp_path)
    assert "did not begin with `holder.once.count`" in first.diagnosis
    assert second.origin.op == "div"
    assert not said("hardware")


def test_the_loops_own_index_goes_back_for_each_micro_batch(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = torch.ones(8, 3, 4)
    data[5, 1] = -1

    def step(x):
        model(x.log()).mean().backward()
        if index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()

    with Guard(tmp_path, model, optimizer) as guard:
        guarded = guard.wrap(step)
        for index, x in enumerate(data):  # noqa: B007
            guarded(x)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.origin.op, incident.origin.rows) == (7, "log", (1,))


def test_so_does_a_list_that_the_loop_fills_for_each(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gains = []

    def step(x, ends_window):
        (model(x) * gains.pop()).sqrt().sum().backward()
        if ends_window:
            optimizer.step()
            optimizer.zero_grad()

    nn.init.constant_(model.bias, 9)
    with Guard(tmp_path, model, optimizer) as guard:
        guarded = guard.wrap(step)
        for index in range(12):
            gains.append(-1.0 if index == 9 else 1.0)
            guarded(torch.ones(2, 1), index % 2 == 1)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.action, incident.origin.op, gains) == ("skip", "sqrt", [])


def test_a_meter_that_is_passed_to_the_step_is_no_batch(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    meter = types.SimpleNamespace(count=0)

    def step(x, meter):
        meter.count += 1
        optimizer.zero_grad()
        (model(x) / (meter.count - 11)).sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer) as guard:
        guarded = guard.wrap(step)
        for x in torch.ones(14, 1):
            guarded(x, meter)
    assert (meter.count, lastgood.incidents(tmp_path)[0].origin.op) == (14, "div")


def test_a_step_that_reaches_too_much_is_not_rerun(tmp_path, monkeypatch):
    monkeypatch.setattr("lastgood.runtime.walk.MAX_OBJECTS", 5)
    assert train(tmp_path, in_a_cell()) == train(None, in_a_cell())
    assert "can reach more than" in lastgood.incidents(tmp_path)[0].diagnosis


def test_a_closed_guard_holds_none_of_what_it_has_walked(tmp_path):
    class Helper:
        count = 0

    def jitter():
        helper.count += 1
        return helper.count

    helper, model = Helper(), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Guard(tmp_path, model, optimizer) as guard:
        guard.wrap(lambda x: (model(x * jitter()).sum().backward(), optimizer.step()))(
            torch.ones(1)
        )
    alive, helper = weakref.ref(helper), None
    gc.collect()
    assert alive() is None
    assert guard.step == 1
