"""Print the minimum seconds to load a program and run it, or, without data, to load and check it.

python time_call.py PROGRAM [DATA PARTICLES]
"""

import sys
import time

import planppl

CALL_COUNT = 4  # the first call also imports modules and fills caches


def time_call(program: str, data: str | None = None, particle_count: str = "1") -> float:
    start_time = time.perf_counter()
    model = planppl.load(program)
    if data is None:
        model.check()
    else:
        model.run(data, particles=int(particle_count), seed=1)
    return time.perf_counter() - start_time


print(min(time_call(*sys.argv[1:]) for _ in range(CALL_COUNT)))
