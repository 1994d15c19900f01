"""A small training run drawn from a seed: its model, its data, and its one fault."""

import math
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from tests.support import unseen

WINDOWS, ROWS, BAD_ROW = 7, 5, 2
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": partial(torch.optim.RMSprop, centered=True),
    "adafactor": torch.optim.Adafactor,
}
CLIPPINGS = {
    "none": lambda weights: None,
    "norm": partial(nn.utils.clip_grad_norm_, max_norm=0.5),
    "value": partial(nn.utils.clip_grad_value_, clip_value=0.1),
    "strict": partial(nn.utils.clip_grad_norm_, max_norm=0.5, error_if_nonfinite=True),
}
RESULTS = {
    "loss": lambda loss: loss,
    "dict": lambda loss: {"count": torch.tensor(1.0), "loss": loss},
    "float": lambda loss: loss.item(),
    "nothing": lambda loss: None,
    "metric_first": lambda loss: (torch.tensor(math.nan), loss.detach()),
}
# The field of the batch, and the value that goes into its bad row.
FAULTS = {
    "nan_input": ("x", math.nan),
    "infinite_label": ("y", math.inf),
    "negative_root": ("gain", -1.0),
    "root_of_zero": ("gain", 0.0),
}


@dataclass(frozen=True)
class Recipe:
    """`rhythm`: the second optimizer, if there is one, steps once in so many windows.

    `side` says where the Python state is that each forward pass advances and reads. With `decays`,
    that pass also shrinks a trained weight through `.data`. With `reruns`, every healthy step is
    probed and diagnosed.
    """

    front_end: str
    optimizers: tuple[str, ...]
    rhythm: int
    accumulation: int
    scaler: bool
    clipping: str
    state: str
    validates: bool
    result: str
    fault: str
    bad_window: int
    bad_micro_batch: int
    side: str
    decays: bool
    reruns: bool

    @property
    def passes_in_bad_window(self):
        """An error in a forward pass ends a call that has the rest of the window in it."""
        raises = self.validates and self.fault in ("nan_input", "negative_root")
        ends_call = raises and self.front_end in ("wrap", "manual")
        return self.bad_micro_batch + 1 if ends_call else self.accumulation

    @property
    def raises(self):
        if self.fault == "root_of_zero":
            return self.clipping == "strict"
        return self.clipping == "strict" or (self.validates and self.fault != "infinite_label")

    @property
    def is_an_overflow(self):
        """A scaler leaves out an update with bad gradients by itself, and that is no incident."""
        return self.scaler and self.fault == "root_of_zero" and not self.raises


def draw(seed):
    choice = random.Random(seed).choice
    front_end = choice(["wrap", "micro_batches", "watch", "automatic", "manual"])
    in_lightning, accumulation = front_end in ("automatic", "manual"), choice([1, 1, 2, 3])
    count = 1 if front_end == "automatic" else choice([1, 2])
    return Recipe(
        front_end=front_end,
        optimizers=tuple(choice(list(OPTIMIZERS)) for _ in range(count)),
        # Under `watch`, a step lasts until every optimizer has stepped.
        rhythm=1 if front_end == "watch" else choice([1, 2, 3]),
        accumulation=accumulation,
        scaler=not in_lightning and choice([False, True]),
        clipping=choice(list(CLIPPINGS)),
        state=choice(["none", "buffer", "attribute", "attribute through data", "array", "frozen"]),
        validates=choice([False, True]),
        result=choice(list(RESULTS)[: 2 if in_lightning else None]),
        fault=choice(list(FAULTS)),
        bad_window=choice(range(WINDOWS)),
        bad_micro_batch=choice(range(accumulation)),
        side=choice(["none", "helper", "closure", "global", "class"]),
        decays=choice([False, False, True]),
        reruns=choice([False, True]),
    )


class Side:
    """Python state that no checkpoint has: a counter, a queue, a log and three generators."""

    of_the_class = None

    def __init__(self):
        self.count, self.queue, self.log = 0, [], []
        self.generators = (
            torch.Generator().manual_seed(2),
            np.random.default_rng(3),
            random.Random(4),
        )

    def advance(self):
        in_torch, in_numpy, in_python = self.generators
        if not self.queue:
            self.queue = torch.randint(9, (3,), generator=in_torch).tolist()
        self.count += 1
        self.log.append(
            self.count + self.queue.pop() + int(in_numpy.integers(9)) + in_python.randrange(9)
        )
        return self.log[-1]


of_the_module = None


def place_side(net):
    """Returns a function that finds the net's new `Side`, from where its recipe keeps that."""
    global of_the_module
    side, place = Side(), net.recipe.side
    net.side = side if place == "helper" else None
    of_the_module = side if place == "global" else None
    Side.of_the_class = side if place == "class" else None
    if place == "closure":
        return lambda: side
    return lambda: net.side or of_the_module or Side.of_the_class


class Net(nn.Module):
    """It carries a running mean of its hidden layer, in the place that the recipe names."""

    def __init__(self, recipe):
        super().__init__()
        torch.manual_seed(0)
        self.recipe, self.first, self.last = recipe, nn.Linear(3, 4), nn.Linear(4, 1)
        if recipe.state == "buffer":
            self.mean = nn.Buffer(torch.zeros(4))
        elif recipe.state == "frozen":
            self.mean = nn.Parameter(torch.zeros(4), requires_grad=False)
        else:
            self.mean = np.zeros(4, np.float32) if recipe.state == "array" else torch.zeros(4)
        self.find_side = place_side(self)
        self.seen = unseen(draws=[])  # by real passes and by reruns

    def forward(self, batch):
        side = self.find_side()
        for _ in range(batch["left_out"] if side else 0):
            side.advance()
        draw = side.advance() if side else 0
        self.seen.draws.append((batch["number"], side.count if side else 0, draw))
        if self.recipe.decays:
            self.last.bias.data.mul_(0.99)
        hidden = torch.sqrt((1 + self.first(batch["x"]) ** 2) * batch["gain"])
        before = torch.as_tensor(self.mean).clone()
        guess = self.last(hidden - before) + 0.01 * draw
        mean = 0.9 * before + 0.1 * hidden.detach().mean(0)
        if self.recipe.state == "attribute":
            self.mean = mean
        elif self.recipe.state == "array":
            self.mean[:] = mean.tolist()
        elif self.recipe.state != "none":
            self.mean.data.copy_(mean)
        normal = torch.distributions.Normal(guess, 1.0, validate_args=self.recipe.validates)
        return -normal.log_prob(batch["y"]).mean()

    def make_optimizers(self):
        kinds = self.recipe.optimizers
        groups = [[self.first, self.last]] if len(kinds) == 1 else [[self.first], [self.last]]
        return [
            OPTIMIZERS[kind](nn.ModuleList(group).parameters(), lr=0.01)
            for kind, group in zip(kinds, groups, strict=True)
        ]


def windows(recipe):
    """For each update, its micro-batches."""
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(1))
    found = [
        [
            {
                "x": rand(ROWS, 3),
                "gain": 1 + rand(ROWS, 1),
                "y": rand(ROWS, 1),
                "due": len(recipe.optimizers) if window % recipe.rhythm == 0 else 1,
                "number": window * recipe.accumulation + position,
                "left_out": 0,
                "first": position == 0,
                "last": position == recipe.accumulation - 1,
            }
            for position in range(recipe.accumulation)
        ]
        for window in range(WINDOWS)
    ]
    field, value = FAULTS[recipe.fault]
    found[recipe.bad_window][recipe.bad_micro_batch][field][BAD_ROW] = value
    return found


def without_bad_window(recipe):
    """The twin's data. Python state moves on in a skipped step, so the next pass catches up."""
    found = windows(recipe)
    del found[recipe.bad_window]
    for window in found[recipe.bad_window :][:1]:
        window[0]["left_out"] = recipe.passes_in_bad_window
    return found
