"""Run ruff, the import rules, mypy and pytest. Sets up its own environment. Arguments go to pytest."""

import os
import sys

from environment import prepare, run

python = prepare("[dev]")
run(python, "-m", "ruff", "check")
run(python, "-m", "ruff", "format", "--check")
run(python.with_name("lint-imports"))
run(python, "-m", "mypy")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # each core has a test process of its own
in_parallel = "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"
run(python, "-m", "pytest", "-rsfE", *in_parallel, *sys.argv[1:])  # it says which tests were skipped, and why
