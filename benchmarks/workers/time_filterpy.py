"""Print the CPU seconds of one predict and update of FilterPy's UKF, on the radar rows of standard input."""

import json
import math
import sys
import time

import numpy as np
from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter

rows = np.array(json.load(sys.stdin))
transition = np.kron(np.eye(2), [[1.0, 1.0], [0.0, 1.0]])  # of (x, x velocity, y, y velocity)
ukf = UnscentedKalmanFilter(
    dim_x=4,
    dim_z=2,
    dt=1.0,
    hx=lambda state: np.array([math.hypot(state[0], state[2]), math.atan2(state[2], state[0])]),
    fx=lambda state, dt: transition @ state,
    points=MerweScaledSigmaPoints(4, alpha=0.1, beta=2.0, kappa=-1.0),
)
ukf.x = np.array([5000.0, 0.0, 5000.0, 0.0])
ukf.P = np.diag([2000.0, 30.0, 2000.0, 30.0]) ** 2
ukf.Q = np.kron(np.eye(2), 0.1 * np.array([[1 / 3, 1 / 2], [1 / 2, 1]]))
ukf.R = np.diag([5.0, 0.002]) ** 2
start_time = time.process_time()
for row in rows:
    ukf.predict()
    ukf.update(row)
print((time.process_time() - start_time) / len(rows))
