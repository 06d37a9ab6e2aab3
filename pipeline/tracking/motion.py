"""A constant-velocity Kalman filter for all tracks at once, with the noise levels of ByteTrack's paper.

All noise is in proportion to a box's size. The gains then do not depend on the size, and are the same for the four
coordinates, so a track needs one 2x2 covariance and no matrix is inverted.

A state is FP64 [11,tracks], with the rows named below.
"""

import numpy as np

BOX = slice(0, 4)  # x1, y1, x2, y2
_VELOCITY = slice(4, 8)  # in pixels a step
_POSITION_VARIANCE = 8  # in box sizes squared
_COVARIANCE = 9
_VELOCITY_VARIANCE = 10
_ROWS = 11

_STEPS_PER_SECOND = 30
_POSITION_NOISE = (1 / 20) ** 2  # variances, for one step
_VELOCITY_NOISE = (1 / 160) ** 2
_MEASUREMENT_NOISE = (1 / 20) ** 2


def start(boxes: np.ndarray) -> np.ndarray:
    """The state of new tracks at `boxes` [4,N], whose velocity is not known."""
    state = np.zeros((_ROWS, boxes.shape[1]))
    state[BOX] = boxes
    state[_POSITION_VARIANCE] = 4 * _POSITION_NOISE
    state[_VELOCITY_VARIANCE] = 100 * _VELOCITY_NOISE
    return state


def predict(state: np.ndarray, seconds: np.ndarray) -> None:
    """Move each track on by its `seconds` [tracks], in place."""
    steps = seconds * _STEPS_PER_SECOND
    position_variance, covariance, velocity_variance = state[_POSITION_VARIANCE:]
    growth = steps * velocity_variance
    state[BOX] += steps * state[_VELOCITY]
    position_variance += steps * (covariance + covariance + growth + _POSITION_NOISE)
    covariance += growth
    velocity_variance += steps * _VELOCITY_NOISE


def correct(state: np.ndarray, boxes: np.ndarray, seen: np.ndarray) -> None:
    """Move the tracks for which `seen` [tracks] holds towards their `boxes` [4,tracks], in place."""
    variances = state[_POSITION_VARIANCE : _COVARIANCE + 1]
    gains = variances * (seen / (state[_POSITION_VARIANCE] + _MEASUREMENT_NOISE))  # for position and velocity
    steps = gains[:, None] * (boxes - state[BOX])
    state[: _VELOCITY.stop] += steps.reshape(_VELOCITY.stop, -1)
    state[_VELOCITY_VARIANCE] -= gains[1] * state[_COVARIANCE]
    variances -= gains[0] * variances


def uncertainty(state: np.ndarray) -> np.ndarray:
    """[tracks]: the standard deviation of each position, in box sizes."""
    return np.sqrt(state[_POSITION_VARIANCE])
