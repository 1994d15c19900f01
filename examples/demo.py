"""One training run, lost to NaN and then saved: make demo"""

import logging
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import digits
import torch
from torch import nn

import lastgood
from lastgood.torch import Guard

SHOWN_STEPS = (0, digits.CORRUPT - 1, digits.CORRUPT, digits.CORRUPT + 1, 224)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
        )

    def forward(self, images):
        images = images / images.std(dim=1, keepdim=True)
        return self.net(images)


def batches():
    data = digits.batches(corrupt=False)
    data[digits.CORRUPT][0][7] = 0  # one blank image
    return [(torch.from_numpy(images), torch.from_numpy(labels)) for images, labels in data]


def set_up():
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def train_step(images, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, train_step


def train_unguarded(checkpoint):
    model, _, train_step = set_up()
    losses = [train_step(*batch).item() for batch in batches()]
    torch.save({"model": model.state_dict()}, checkpoint)
    return model, losses


def train_guarded(folder):
    model, optimizer, train_step = set_up()
    with Guard(folder, model, optimizer) as guard:
        step = guard.wrap(train_step)
        losses = [step(*batch).item() for _, batch in guard.steps(batches())]
    return model, losses


@torch.no_grad()
def show_run(model, losses, checkpoint):
    weights = torch.load(checkpoint)["model"].values()
    finite = all(weight.isfinite().all() for weight in weights)
    accuracy = digits.accuracy(lambda images: model.eval()(torch.from_numpy(images)))
    print("  step    " + "".join(f"{step:7}" for step in SHOWN_STEPS))
    print("  loss    " + "".join(f"{losses[step]:7.2f}" for step in SHOWN_STEPS))
    print(f"  Test accuracy {accuracy:.1%}. The checkpoint {'is finite' if finite else 'is NaN'}.")


def show_origin(origin):
    for line in str(origin).splitlines():
        print(textwrap.fill(line, 88, subsequent_indent=" " * 11))


def write_report(folder):
    page = folder / "report.html"
    command = [sys.executable, "-m", "lastgood", "report", folder, "--output", page]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return page


def main():
    # The guard's log line would tell the story ahead of its turn.
    logging.getLogger("lastgood").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # more only slow a model this small
    Path("runs").mkdir(exist_ok=True)
    folder = Path("runs", Path(tempfile.mkdtemp(prefix="demo-", dir="runs")).name)
    print("A small network learns handwritten digits. One training image is blank.")

    print("\n1. Without lastgood, the run is lost.")
    show_run(*train_unguarded(folder / "unguarded.pt"), folder / "unguarded.pt")

    model, losses = train_guarded(folder / "guarded")
    (incident,) = lastgood.incidents(folder / "guarded")
    print(f"\n2. With lastgood, the same run skips step {incident.step} and goes on.")
    show_run(model, losses, lastgood.latest(folder / "guarded"))

    print("\n3. lastgood names the line at fault, and the row of the batch.")
    show_origin(incident.origin)

    print("\n4. The report has the loss curve and this diagnosis. Open it in a browser:")
    print(f"  {write_report(folder / 'guarded').absolute()}")


if __name__ == "__main__":
    main()
