"""What a loop keeps or edits beside its step comes through a skip as it should."""

import copy
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch

import lastgood
from lastgood.cli.main import main
from lastgood.torch import Guard
from tests.support import DEVICE, actions
from tests.torch.support import assert_same, batches, is_finite, network, without


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


@pytest.mark.parametrize("earlier_passes", [0, 1])
def test_a_watched_skip_keeps_what_the_loop_has_loaded_ahead_of_the_pass(earlier_passes, tmp_path):
    def train(data):
        for _, batch in guard.steps(data) if earlier_passes else enumerate(data):
            optimizer.zero_grad()
            guard.watch(loss_of(model, batch)).backward()
            optimizer.step()

    model, pretrained = network(), network(seed=1)
    pretrained(batches()[0][0])
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    with Guard(tmp_path, model, optimizer) as guard:
        guard.restore()
        train(batches(3 * earlier_passes))
        model.load_state_dict(pretrained.state_dict())
        train(batches(1, bad=[0]))
    assert actions(tmp_path) == [(3 * earlier_passes, "skip")]
    assert_same(model.state_dict(), pretrained.state_dict())


class Average:
    """It keeps a copy of the model, and averages the buffers too."""

    def __init__(self, model):
        self.copy = copy.deepcopy(model).eval()
        self.updates = 0

    def update(self, model):
        self.updates += 1
        live = model.state_dict()
        for name, own in self.copy.state_dict().items():
            if own.is_floating_point():
                own.lerp_(live[name], 1 / (1 + self.updates))

    def state_dict(self):
        return {"copy": self.copy.state_dict(), "updates": self.updates}

    def load_state_dict(self, state):
        self.copy.load_state_dict(state["copy"])
        self.updates = state["updates"]


def averaged(folder, data, is_in_extra=True, scaled=False):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    average = Average(model)
    scaler = torch.amp.GradScaler(DEVICE, 4.0, enabled=scaled)

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        average.update(model)

    extra = {"scaler": scaler} | ({"average": average} if is_in_extra else {})
    with Guard(folder, model, optimizer, extra=extra) as guard:
        guarded = guard.wrap(step)
        for batch in data:
            guarded(batch)
    return average.state_dict()


def test_an_average_that_holds_a_copy_of_the_model_goes_back_in_a_skip(tmp_path):
    state = averaged(tmp_path / "bad", batches(bad=[4]))
    assert actions(tmp_path / "bad") == [(4, "skip")]
    assert_same(state, averaged(tmp_path / "twin", without(batches(), [4])))


@pytest.mark.parametrize("scaled", [False, True])
def test_an_average_that_the_guard_was_not_given_takes_no_nan_from_the_buffers(scaled, tmp_path):
    assert is_finite(averaged(tmp_path, batches(bad=[4]), is_in_extra=False, scaled=scaled))
    assert actions(tmp_path) == [(4, "skip")]


def alternating(folder, count):
    """The first layer's optimizer steps after every third batch, and the last one's after each."""
    model = network()
    rare, usual = (torch.optim.Adam(part.parameters(), 0.01) for part in (model[0], model[1:]))
    guard = folder and Guard(folder, model, [rare, usual])
    with guard or nullcontext():
        for index, batch in enumerate(batches(count)):
            model.zero_grad()
            loss = loss_of(model, batch)
            (guard.watch(loss) if guard else loss).backward()
            usual.step()
            if index % 3 == 2:
                rare.step()
    return model.state_dict()


@pytest.mark.parametrize("count", [2, 8])
def test_a_watched_loop_keeps_its_last_updates_though_an_optimizer_is_yet_to_step(count, tmp_path):
    assert_same(alternating(tmp_path, count), alternating(None, count))
    assert_same(torch.load(lastgood.latest(tmp_path))["model"], alternating(None, count))


def test_extra_may_name_the_model_and_the_optimizer_again(tmp_path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with Guard(tmp_path, model, optimizer, extra={"model": model, "optimizer": optimizer}) as guard:
        for batch in batches(bad=[4]):
            optimizer.zero_grad()
            guard.watch(loss_of(model, batch)).backward()
            optimizer.step()
    assert (guard.step, actions(tmp_path)) == (8, [(4, "skip")])


def test_a_watched_loop_that_passes_over_a_bad_loss_by_itself_loses_no_other_batch(tmp_path):
    def train(folder, data):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        with Guard(folder, model, optimizer) as guard:
            for _, batch in guard.steps(data):
                loss = guard.watch(loss_of(model, batch))
                if not loss.isfinite():
                    continue
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return model.state_dict()

    state = train(tmp_path / "bad", batches(bad=[4]))
    assert actions(tmp_path / "bad") == [(4, "skip")]
    assert_same(state, train(tmp_path / "twin", without(batches(), [4])))


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_an_average_in_a_dict_goes_back_in_a_rollback(nested, resumed, tmp_path):
    def train(data):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        kept = {"ema": start, "steps": 0} if nested else start
        best = {"state": copy.deepcopy(start)}
        extra = {"kept": kept, "best": best}
        with Guard(
            tmp_path, model, optimizer, extra=extra, policy={"max_skips": 0}, diagnose=False
        ) as guard:
            guard.restore()
            for _, batch in guard.steps(data):
                optimizer.zero_grad()
                scale = torch.nan if guard.step == 6 else 1
                guard.watch(loss_of(model, batch) * scale).backward()
                optimizer.step()
                if guard.last_incident:
                    return kept, best, guard.last_incident.restored_step
                for name, weight in model.named_parameters():
                    (kept["ema"] if nested else kept)[name].lerp_(weight.detach(), 0.5)
                best["state"] = copy.deepcopy(kept["ema"] if nested else kept)
                if nested:
                    kept["steps"] += 1
                history[guard.step] = copy.deepcopy(best["state"])

    history = {0: {name: weight.detach() for name, weight in network().named_parameters()}}
    if resumed:
        train(batches(3))
    kept, best, step = train(batches(8))
    assert step < 6
    assert_same(kept["ema"] if nested else kept, history[step])
    assert_same(best["state"], history[6])
    assert kept.get("steps", 6) == 6


@pytest.mark.parametrize("stop", [(0, 2), (1, 0), (1, 2)])
def test_an_epochs_metrics_and_sums_resume_with_what_they_have_gathered(stop, tmp_path):
    from torchmetrics import CatMetric, MeanMetric, MetricCollection, MinMetric

    def train(folder, stop=None):
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        metrics = MetricCollection([MeanMetric(), CatMetric(), MinMetric()]).to(DEVICE)
        sums = {"loss": 0.0}
        with (
            suppress(KeyboardInterrupt),
            Guard(folder, model, optimizer, extra={"metrics": metrics, "sums": sums}) as guard,
        ):
            guard.restore()
            for epoch in range(2):
                metrics.reset()
                sums["loss"] = 0.0
                for index, batch in guard.steps(batches(4)):
                    if (epoch, index) == stop:
                        raise KeyboardInterrupt
                    optimizer.zero_grad()
                    loss = guard.watch(loss_of(model, batch))
                    loss.backward()
                    optimizer.step()
                    metrics.update(loss)
                    sums["loss"] += loss.item()
                    scores.append(metrics.compute() | sums)

    scores = []
    train(tmp_path / "stopped", stop)
    assert main(["scan", lastgood.latest(tmp_path / "stopped")]) == 0
    train(tmp_path / "stopped")
    train(tmp_path / "unbroken")
    assert_same(scores[:8], scores[8:])


def count_through(folder, extra, count, length=4, stop=None, after_restore=lambda: None):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with suppress(KeyboardInterrupt), Guard(folder, model, optimizer, extra=extra) as guard:
        guard.restore()
        after_restore()
        for index, batch in guard.steps(batches(length)):
            if index == stop:
                raise KeyboardInterrupt
            optimizer.zero_grad()
            guard.watch(loss_of(model, batch)).backward()
            optimizer.step()
            count()


def test_a_count_that_is_reset_to_go_on_with_an_ended_run_stays_reset(tmp_path):
    def train(length):
        waited = Counter(steps=0)
        count, reset = partial(waited.update, ["steps"]), partial(waited.__setitem__, "steps", 0)
        count_through(tmp_path, {"waited": waited}, count, length, after_restore=reset)
        return waited["steps"]

    assert [train(4), train(5)] == [4, 1]


def test_a_resume_needs_not_have_each_metric_that_was_saved(tmp_path):
    from torchmetrics import MaxMetric, MetricCollection, SumMetric

    for kinds, stop in [([SumMetric, MaxMetric], 2), ([SumMetric], None)]:
        metrics = MetricCollection([kind() for kind in kinds])
        count_through(tmp_path, {"metrics": metrics}, partial(metrics.update, 1.0), stop=stop)
    assert metrics.compute() == {"SumMetric": 4}


def test_a_metric_that_holds_nan_does_not_spoil_a_checkpoint(tmp_path):
    from torchmetrics import MeanSquaredError

    error = MeanSquaredError()
    count = partial(error.update, torch.full([1], torch.nan), torch.ones(1))
    count_through(tmp_path, {"error": error}, count)
    assert main(["scan", lastgood.latest(tmp_path)]) == 0
