"""Each rank's batches. A plan has a mark for each step, and only rank 1 is ever given trouble.

"." is healthy, "n" has NaN in row 2, "z" has a zero under a root in row 3, "h" has harder
targets, "-" is left out.
"""

import numpy as np


def batches(plan, rank):
    found = []
    for step, mark in enumerate(plan):
        x = np.random.default_rng([step, rank]).normal(size=(6, 4)).astype(np.float32)
        gain = np.ones((6, 1), np.float32)
        y = np.sin(x.sum(1, keepdims=True))
        if rank == 1 and mark == "n":
            x[2, 1] = np.nan
        if rank == 1 and mark == "z":
            gain[3] = 0
        if rank == 1 and mark == "h":
            y += 30
        if mark != "-":
            found.append((x, gain, y))
    return found
