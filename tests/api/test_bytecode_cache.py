"""A process that finds its program in the cache loads neither the parser nor the compiler."""

import os
import subprocess
import sys

SCRIPT = """
import sys
import planppl
report = planppl.load(sys.argv[1]).check()
print(report.satisfiable, sorted({"lark", "planppl.compiler.lowering.functions"} & set(sys.modules)))
"""
PROGRAM = """
from noise import get_variance

def model(rows):
    x:symbolic = sample(Gaussian(0, 1))
    for y in rows:
        observe(Gaussian(x, get_variance(x)), y)
"""


def test_cache_is_used_until_an_imported_module_changes(tmp_path):
    (tmp_path / "model.ppl").write_text(PROGRAM)

    def check_with_variance(expression):
        (tmp_path / "noise.ppl").write_text(f"def get_variance(x):\n    return {expression}\n")
        command = [sys.executable, "-c", SCRIPT, tmp_path / "model.ppl"]
        environment = {**os.environ, "PLANPPL_CACHE": str(tmp_path / "cache")}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    assert check_with_variance("2").startswith("True ['lark', ")
    assert check_with_variance("2") == "True []\n"
    assert check_with_variance("exp(x)").startswith("False")
