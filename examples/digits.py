"""scikit-learn's digits as a list of batches, one of which is corrupt."""

import numpy as np
from sklearn.datasets import load_digits

CORRUPT = 60
_TRAIN, _SIZE, _EPOCHS = 1440, 32, 5


def _shuffled():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    return (images[order] / 16).astype(np.float32), labels[order]


def batches(corrupt=True):
    images, labels = _shuffled()
    rng = np.random.default_rng(1)
    rows = np.concatenate([rng.permutation(_TRAIN) for _ in range(_EPOCHS)]).reshape(-1, _SIZE)
    data = [(images[chosen], labels[chosen]) for chosen in rows]
    if corrupt:
        data[CORRUPT][0][7, 20] = np.nan  # one pixel of one image
    return data


def accuracy(predict):
    """`predict` maps an array of images to an array of logits."""
    images, labels = _shuffled()
    return float(np.mean(np.asarray(predict(images[_TRAIN:])).argmax(-1) == labels[_TRAIN:]))
