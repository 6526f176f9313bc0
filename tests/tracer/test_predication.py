"""Lists and recursions whose size differs between particles, against Python on every value of the bits."""

import itertools
import random
import textwrap

import numpy as np
import pytest
from scipy import stats

import planppl

BIT_COUNT = 6
READINGS = [2.0, 5.0, 1.0, 4.0, 3.0, 7.0, 6.0, 9.0, 8.0, 0.0, 2.5, 3.5]
HEADER = f"""
def count_bits(bits, index):
    return 1 + count_bits(bits, index + 1) if index < {BIT_COUNT} and bits[index] else 0

def list_bits(bits, index):
    if index == {BIT_COUNT} or not bits[index]:
        return []
    return [index] + list_bits(bits, index + 1)

def model(readings):
    bits:sample = [sample(Bernoulli(0.5)) for _ in range({BIT_COUNT})]
    xs = INITIAL
    total = 0
    for t, y in enumerate(readings):
        a, b = bits[t % {BIT_COUNT}], bits[(t * 5 + 1) % {BIT_COUNT}]
        factor(0.0)
"""
STATEMENTS = [
    "if a:\n    xs.append(y)",
    "if b:\n    xs.append(t)\nelse:\n    total += 1",
    "if a and b:\n    xs += [1, y]",
    "if b:\n    xs = xs + [t + a]",
    "if a and not b:\n    xs = []",
    "if xs and b:\n    total += xs.pop()",
    "if len(xs) > 1 and a:\n    total += xs.pop(0)",
    "if xs:\n    total += xs[-1]",
    "if len(xs) > 2:\n    xs[1] = xs[0] + xs[-2]",
    "xs = [x for x in xs if x > 1 or a]",
    "total += sum(xs) + (y in xs)",
    "total += max(xs) if xs else 0",
    "for index, x in enumerate(xs):\n    if x > 6:\n        break\n    total += index * x",
    "alias = xs\nif b:\n    alias.append(3)",
    "xs = xs[-3:]",
    "total += count_bits(bits, t % 3)",
    "if t == 4:\n    xs.extend(list_bits(bits, 2))",
    "total += sum([index * y for index in range(a + 2 * b)])",
]


def make_source(statements, initial="[]", result="total + 100 * len(xs)"):
    body = textwrap.indent("\n".join(statements), " " * 8)
    return f"{HEADER.replace('INITIAL', initial)}{body}\n    return {result}\n\ninfer(model)\n"


def run_in_python(source):
    """Return the result of `source` for each value of its bits."""
    results = []
    for bits in itertools.product([False, True], repeat=BIT_COUNT):
        remaining_bits = iter(bits)
        names = {
            "sample": lambda _, source=remaining_bits: next(source),
            "Bernoulli": float,
            "factor": float,
            "infer": id,
        }
        exec(source, names)
        results.append(names["model"](READINGS))
    return results


def assert_matches_python(source):
    expected = np.array(run_in_python(source), dtype=float)
    result = planppl.loads(source).run(READINGS).result
    assert [result["mean"], result["sd"]] == pytest.approx([expected.mean(), expected.std()], abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.subsampled(3)
def test_random_list_programs_match_python(seed):
    rng = random.Random(seed)
    statements = [STATEMENTS[seed % 4], *rng.sample(STATEMENTS, 3)]
    rng.shuffle(statements)
    assert_matches_python(make_source(statements, rng.choice(["[]", "[1, 2]"])))


@pytest.mark.parametrize("statement", STATEMENTS[4:])
def test_each_operation_matches_python(statement):
    assert_matches_python(make_source(["if a and t < 4:\n    xs.append(y)", statement]))


def test_a_returned_list_has_the_items_of_each_particle():
    source = make_source(["if a:\n    xs.append(y)"], result="xs")
    lists = run_in_python(source)
    result = planppl.loads(source).run(READINGS).result
    assert result["length"]["mean"] == pytest.approx(np.mean(list(map(len, lists))))
    assert result["items"][2]["mean"] == pytest.approx(np.mean([xs[2] for xs in lists if len(xs) > 2]))


@pytest.mark.parametrize("expression", ["xs[-1]", "xs[0]", "xs.pop()"])
def test_a_read_of_an_empty_list_is_an_error(expression):
    with pytest.raises(planppl.Error) as raised:
        planppl.loads(make_source(["if a:\n    xs.append(y)", f"total += {expression}"])).run(READINGS)
    assert raised.value.diagnostics[0].code == "index-error"


SUCCESSES = """
def count_retries():
    return 1 + count_retries() if sample(Bernoulli(0.4)) else 0

def model(readings):
    successes = []
    for y in readings:
        if count_retries() == 1:
            successes.append(y)
        observe(Gaussian(0, 1), y)
        yield sum(successes)
"""


def test_a_stream_with_a_padded_list_resumes(tmp_path):
    model = planppl.loads(SUCCESSES + "infer(model)")
    stream = model.stream(particles=4000, seed=1)
    stream.feed(READINGS[:4])
    stream.save_state(tmp_path / "state.json")
    assert '"padded"' in (tmp_path / "state.json").read_text()
    expected = stream.step(READINGS[4])
    assert model.stream(resume=tmp_path / "state.json").step(READINGS[4]) == expected
    assert expected["mean"] == pytest.approx(0.24 * sum(READINGS[:5]), abs=0.2)


def test_a_proved_plan_holds_where_masks_would_violate_it():
    model = planppl.loads("""
def model(readings):
    rate:symbolic = sample(Gamma(2, 1))
    other:symbolic = sample(Gamma(3, 1))
    changes = []
    for y in readings:
        total = rate
        if sample(Bernoulli(0.5)):
            changes.append(y)
            total = 2 * other
        observe(Poisson(total), y)
    return len(changes)
""")
    assert model.check().satisfiable
    assert not model.run([1, 2, 3], particles=100, seed=1).violations


@pytest.mark.parametrize(
    "statement",
    [
        "total += {'calm': 1, 'storm': y, 'fog': t}[mode]",
        "total += (mode == 'fog') + 2 * (mode in ('calm', 'fog')) + 4 * (mode + '!' != 'calm!')",
        "total += len(mode)",
        "mode = {'calm': 'fog', 'fog': 'storm', 'storm': 'calm'}[mode]\ntotal += t * (mode == 'fog')",
        "other = ['calm', 'fog', 'storm'][a + b]\ntotal += other == mode",
        "if mode != 'fog':\n    total += {'calm': [1, 2], 'storm': [3, 4]}[mode][b]",
    ],
)
def test_a_string_that_differs_between_particles_matches_python(statement):
    choice = "if t == 0:\n    mode = 'calm'\nif a:\n    mode = 'storm' if b else 'fog'"
    assert_matches_python(make_source([choice, statement]))


def test_items_that_cannot_stay_symbolic_are_sampled_before_they_are_appended():
    posterior = planppl.loads("""
def model(readings):
    sizes = [sample(Exponential(1)) for _ in range(sample(Poisson(2)))]
    return sum([size for size in sizes if size > 1])
""").run([0.0], particles=20000, seed=1)
    assert posterior.result["mean"] == pytest.approx(4 / np.e, abs=0.06)


def test_a_regime_with_a_name_is_as_exact_as_one_with_a_number():
    source = """
def model(readings):
    regime = CALM
    for y in readings:
        if sample(Bernoulli(0.2)):
            regime = STORMY if regime == CALM else CALM
        observe(Gaussian(0, {CALM: 1, STORMY: 9}[regime]), y)
    return regime == STORMY
"""
    transition, probabilities, log_evidence = np.array([[0.8, 0.2], [0.2, 0.8]]), np.array([1.0, 0.0]), 0.0
    for y in READINGS:
        joint = probabilities @ transition * stats.norm.pdf(y, scale=[1, 3])
        probabilities, log_evidence = joint / joint.sum(), log_evidence + np.log(joint.sum())
    posterior = planppl.loads(f"CALM, STORMY = 'calm', 'stormy'\n{source}").run(READINGS)
    assert posterior.exact
    assert [posterior.result["mean"], posterior.log_evidence] == pytest.approx(
        [probabilities[1], log_evidence]
    )
