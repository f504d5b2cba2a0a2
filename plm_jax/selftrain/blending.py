"""Better pseudo-labels than a teacher of few examples gives alone.

A linear classifier on the sentence vectors, which the bank has already, errs elsewhere than the teacher does.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from plm_jax.selftrain.index import Vectors

Scores = Float[np.ndarray, "N classes"]
Targets = Int[np.ndarray, " N"]

FEWEST_EXAMPLES = 50  # for validation; fewer could not weigh the voices
_RIDGE = 10  # times the mean square of a unit vector's entries
_SHARPENING = 2  # a student that only matched calibrated probabilities would learn nothing new


def linear_scores(train: Vectors, targets: Targets, classes: int, vectors: Vectors) -> Scores:
    """Ridge regression on the classes' indicators."""
    centred, width = train - train.mean(axis=0), train.shape[1]
    covariance = centred.T @ centred / len(train) + _RIDGE / width * np.eye(width)
    return vectors @ np.linalg.solve(covariance, centred.T @ np.eye(classes)[targets] / len(train))


def blend(teacher: Scores, linear: Scores, gold: Targets) -> tuple[Scores, Float[np.ndarray, " 3"]]:
    """The candidates' probabilities, and the voices' weights. Rows are the validation examples, then the candidates.

    The voices are the teacher's log probabilities, their mean over the candidates, and the linear scores. The second
    stands apart so that a teacher's leaning towards some classes can be taken out.
    """
    logits = np.log(teacher + 1e-6)
    logits -= logits.mean(axis=1, keepdims=True)
    leaning, linear = logits[len(gold) :].mean(axis=0), linear - linear[len(gold) :].mean(axis=0)
    voices = np.stack(np.broadcast_arrays(logits - leaning, leaning, linear), axis=-1)
    voices /= np.array([logits.std(), logits.std(), linear.std()]) + 1e-9

    def loss(weights: np.ndarray) -> float:
        return -special.log_softmax(voices[: len(gold)] @ weights, axis=1)[np.arange(len(gold)), gold].mean()

    weights = optimize.minimize(loss, np.full(3, 0.5), bounds=[(0.05, 10), (0, 10), (0, 10)]).x
    weights[1] = min(weights[:2])  # more leaning than the teacher's own would only copy the validation data's ratio
    return special.softmax(_SHARPENING * voices[len(gold) :] @ weights, axis=1), weights
