"""The standard library's module `tracking`, for functions that `planppl.model` decorates."""

# Generated from stdlib/tracking.ppl by `python -m planppl.frontend.python.stub_generator`.
# ruff: noqa: B006, E501, RUF100
# fmt: off

from planppl.language.values import Value, make_call_error


def constant_velocity(position: Value, velocity: Value, intensity: Value, dt: Value=1) -> Value:
    """Return the (position, velocity) along one axis after a time `dt`, under white-noise acceleration.

    The velocity gains variance `intensity * dt`. Two steps of `dt / 2` equal one of `dt`, and `dt` may be 0.
    """
    raise make_call_error('constant_velocity')


def observe_with_outliers(mean: Value, var: Value, reading: Value, chance: Value=0.05, inflation: Value=100) -> Value:
    """Observe `reading` around `mean` with variance `var`, or `inflation * var` with probability `chance`.

    Return whether the reading is an outlier. That flag is sampled, so that a Gaussian `mean` stays symbolic.
    """
    raise make_call_error('observe_with_outliers')


def coordinated_turn(x: Value, y: Value, vx: Value, vy: Value, turn_rate: Value, intensity: Value, dt: Value=1) -> Value:
    """Return the (x, y, vx, vy) after a time `dt` on a circle, with `turn_rate` in radians per unit of time.

    A positive rate turns from the x axis towards the y axis. Each axis gains the noise of `constant_velocity`.
    """
    raise make_call_error('coordinated_turn')


def observe_range_bearing(x: Value, y: Value, measured_range: Value, bearing: Value, range_var: Value, bearing_var: Value) -> Value:
    """Observe the distance and the direction of (`x`, `y`) from a sensor at the origin. Either may be missing.

    `bearing` is in radians from the x axis towards the y axis, in any range: it may cross from pi to -pi.
    """
    raise make_call_error('observe_range_bearing')


def observe_in_clutter(readings: Value, detections: Value, detection_probability: Value, clutter_density: Value) -> Value:
    """Observe `detections`, of which each target makes at most one. The others are clutter.

    `readings` has the Gaussian or MvGaussian of each target's detection. `clutter_density` is the mean number of
    false detections per unit of their volume. Return the index of each target's detection, or -1 if it has none.
    The evidence is relative to that of clutter alone.
    """
    raise make_call_error('observe_in_clutter')


def draw_association(predictions: Value, detections: Value, taken_indices: Value, odds: Value, miss_weight: Value) -> Value:
    """Draw the detection of the first of `predictions`, outside `taken_indices`, or -1 for none.

    Return its index, and the log of its prior odds divided by the probability of the draw. A detection is less
    likely where the other `predictions` need it. For two independent targets the draw is from the posterior.
    """
    raise make_call_error('draw_association')


def weigh_detection(predictions: Value, detections: Value, index: Value, taken_indices: Value, odds: Value) -> Value:
    """Return the odds of each of `predictions` against clutter for detection `index`, or 0 if it is taken."""
    raise make_call_error('weigh_detection')
