"""A resumed loop that shuffles with a generator in `extra` gets the order that it had."""

from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lastgood.flax import Guard


@jax.jit
def train_step(weight, batch):
    return weight * 0.5 + batch[0], batch.mean()


def drawn_anew(generator, order):
    return generator.permutation(12).reshape(4, 3)


def in_place(generator, order):
    generator.shuffle(order)
    return order.reshape(4, 3)


def in_a_generator(generator, order):
    yield from in_place(generator, order)


def train(folder, make_pass, make_generator, stop=None):
    generator, order, made = make_generator(0), np.arange(12), []
    with suppress(KeyboardInterrupt), Guard(folder, extra={"generator": generator}) as guard:
        weight = guard.restore(jnp.zeros(()))
        step = guard.wrap(train_step)
        for epoch in range(4):
            for index, batch in guard.steps(make_pass(generator, order)):
                if (epoch, index) == stop:
                    raise KeyboardInterrupt
                noise = 0 if make_pass is in_a_generator else generator.random()
                weight, _ = step(weight, jnp.asarray(batch + noise, jnp.float32))
                made.append((batch.tolist(), float(weight)))
    return made


@pytest.mark.parametrize(
    ("make_generator", "stop"), [(np.random.default_rng, (2, 2)), (np.random.RandomState, (3, 0))]
)
@pytest.mark.parametrize("make_pass", [drawn_anew, in_place, in_a_generator])
def test_a_resume_has_the_order_of_an_unbroken_run(make_pass, make_generator, stop, tmp_path):
    before = train(tmp_path / "stopped", make_pass, make_generator, stop)
    after = train(tmp_path / "stopped", make_pass, make_generator)
    assert before + after == train(tmp_path / "unbroken", make_pass, make_generator)


class Numbers:
    count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield jnp.full(1, self.count, jnp.float32)

    def get_state(self):
        return self.count

    def set_state(self, count):
        self.count = count


def test_an_iterator_that_is_moved_on_after_restore_stays_there(tmp_path):
    for left_out in (0, 100):
        numbers = Numbers()
        with Guard(tmp_path, extra={"numbers": numbers}) as guard:
            weight = guard.restore(jnp.zeros(()))
            numbers.count += left_out
            _, batch = next(guard.steps(numbers))
            guard.wrap(train_step)(weight, batch)
    assert batch[0] == 102
