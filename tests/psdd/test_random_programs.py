"""Random programs over a PSDD: an accepted plan has no violation, and results match enumeration."""

import random

import pytest

from tests.fuzzing import FUZZ_CASE_COUNT
from tests.psdd.programs import ROWS, build_source, compute_exact_posterior, flatten_means, load_with_prior


def generate_statement(rng):
    def generate_bit():
        return rng.choice(["s[0]", "s[1]", "s[-1]", "s[row[5]]", "s[row[0] + 1]", "b", "b", "s[2:][1]"])

    def generate_condition():
        return rng.choice(
            [
                generate_bit(),
                generate_bit(),
                generate_bit(),
                f"not {generate_bit()}",
                f"({generate_bit()} or {generate_bit()})",
                "z",
                "c",
            ]
        )

    return rng.choice(
        [
            f"observe(Gaussian(row[1] if {generate_condition()} else 2, 3), row[2])",
            f"observe(Bernoulli(0.7 if {generate_condition()} else 0.4), row[3])",
            f"observe(Gaussian({generate_bit()}, 1 + c), 0.5)",
            f"factor(0.5 * ({generate_condition()}))",
            f"assume({generate_condition()} or {generate_condition()} or not s[3])",
            "assume(at_most(2 + row[0], s))",
            "assume(s[0] + s[1] + s[2] != 2 - c)",
            f"b = {generate_condition()}",
            f"if row[4]:\n  b = {generate_bit()}",
            f"if c:\n  observe(Gaussian({generate_bit()}, 2), 1)",
            "for i in range(len(s)):\n  observe(Gaussian(s[i], 4), row[i])",
            f"total = total + {generate_bit()}",
        ]
    )


@pytest.mark.parametrize("seed", range(FUZZ_CASE_COUNT // 100))
def test_random_program_matches_enumeration(seed, prior, prior_directory):
    rng = random.Random(seed)
    prefix = [
        rng.choice(["c = False", "c = True", "c:sample = sample(Bernoulli(0.5))"]),
        rng.choice(["z = True", "z = sample(Bernoulli(0.3))", "z = sample(Bernoulli(0.8 if s[1] else 0.1))"]),
        "b, total = s[2], 0",
        "for row in rows:",
    ]
    lines = [
        *prefix,
        *(" " + generate_statement(rng) for _ in range(rng.randint(1, 4))),
        "return s, b, total",
    ]
    source, rows = build_source("\n".join(lines)), rng.sample(ROWS, 4)
    model = load_with_prior(source, prior_directory)
    actual = model.run(rows, particles=20_000, seed=seed, force=True).to_dict()
    assert not (actual["violations"] and model.check().satisfiable), source
    expected_log_evidence, expected_means = compute_exact_posterior(source, prior, rows)
    evidence_tolerance, mean_tolerance = (1e-9, 1e-9) if actual["exact"] else (0.06, 0.08)
    assert actual["log_evidence"] == pytest.approx(expected_log_evidence, abs=evidence_tolerance), source
    assert flatten_means(actual["result"]) == pytest.approx(expected_means, abs=mean_tolerance, rel=1e-9), (
        source
    )
