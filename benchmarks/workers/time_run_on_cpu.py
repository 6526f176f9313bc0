"""Run the command line of planppl on a CPU clock, so that the `timing` that it reports excludes waiting."""

import runpy
import time

time.perf_counter = time.process_time
runpy.run_module("planppl", run_name="__main__")
