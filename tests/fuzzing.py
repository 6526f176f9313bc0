"""Seeded mutation of valid inputs for fuzz tests. Set the environment variable FUZZ_CASES for more cases."""

import os
from collections.abc import Iterable, Sequence
from random import Random

FUZZ_CASE_COUNT = int(os.environ.get("FUZZ_CASES", "600"))


def mutate_tokens[Token](rng: Random, tokens: Iterable[Token], extra_tokens: Sequence[Token]) -> list[Token]:
    """Return a copy of `tokens` with one to five random edits, whose new tokens come from `extra_tokens`."""
    mutant = list(tokens)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        index = rng.randrange(len(mutant) + 1)
        source_index = rng.randrange(len(mutant) + 1)
        extra_token = rng.choice(extra_tokens)
        replacements = [
            [],  # delete
            [extra_token],  # replace
            [extra_token, *mutant[index : index + 1]],  # insert
            mutant[source_index : source_index + 1],  # copy from elsewhere
            mutant[index : index + 4] * 2,  # repeat
        ]
        mutant[index : index + 1] = rng.choice(replacements)
    return mutant
