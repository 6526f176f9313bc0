"""A wheel, a source distribution and a git URL each install a working copy outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OFFLINE_PIP_OPTIONS = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile"
PRINT_RESOURCE_DIRECTORIES = """
from planppl.frontend.sources import get_resource_directory
print(get_resource_directory("grammar"))
print(get_resource_directory("stdlib"))
"""


def run_python(*arguments, **options):
    """Return the standard output of the interpreter on `arguments`, which must succeed."""
    completed = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


@pytest.mark.parametrize("distribution", ["wheel", "sdist", "git"])
@pytest.mark.subsampled(3)
def test_installed_package_checks_and_runs_examples(tmp_path, distribution):
    if distribution != "git":
        run_python("-m", "hatchling", "build", "--target", distribution, "--directory", tmp_path, cwd=ROOT)
        [requirement] = tmp_path.iterdir()
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"  # this installs HEAD, without uncommitted changes
    else:
        pytest.skip("this is not a git checkout")
    site_directory = tmp_path / "site"
    run_python("-m", "pip", "install", *OFFLINE_PIP_OPTIONS, "--target", site_directory, requirement)
    package_directory = site_directory / "planppl"
    assert (package_directory / "py.typed").exists()

    examples_directory = shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def run_installed(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site_directory)}
        return run_python(*arguments, cwd=examples_directory, env=environment)

    resource_directories = run_installed("-c", PRINT_RESOURCE_DIRECTORIES).splitlines()
    assert resource_directories == [str(package_directory / "grammar"), str(package_directory / "stdlib")]
    script = site_directory / "bin/planppl"
    verdicts = run_installed(script, "check", "tracker.ppl", "nile.ppl", "--format", "json")
    assert [json.loads(line)["satisfiable"] for line in verdicts.splitlines()] == [True, True]
    summary = run_installed(script, "run", "tracker.ppl", "--particles", "16", "--format", "json")
    assert len(json.loads(summary)["result"][0]) == 101
