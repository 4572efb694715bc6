"""Run ruff, the import rules, mypy and pytest. Sets up its own environment. Arguments go to pytest."""

import sys

from environment import prepare, run

python = prepare("[dev]")
run(python, "-m", "ruff", "check")
run(python, "-m", "ruff", "format", "--check")
run(python.with_name("lint-imports"))
run(python, "-m", "mypy")
run(python, "-m", "pytest", "-rsfE", *sys.argv[1:])  # it says which tests were skipped, and why
