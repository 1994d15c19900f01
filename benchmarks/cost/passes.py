"""A stopwatch on the model's own passes, which hold nearly all of a step's noise.

What a variant adds outside of them can be measured ten times more finely than its whole step. That
leaves out whatever slows the passes themselves, such as a colder cache or a background save.
"""

import time

enabled = False
seconds = 0.0


def timed(function, wait=lambda result: None):
    """`wait(result)` returns once the work under way is done."""

    def call(*args, **kwargs):
        global seconds
        wait(None)
        began = time.perf_counter()
        result = function(*args, **kwargs)
        wait(result)
        seconds += time.perf_counter() - began
        return result

    return call if enabled else function
