"""Schemathesis, with all its checks, against `cnn serve`."""

import argparse
import subprocess
import sys
from pathlib import Path

from measure import CNN, scratch
from serve_load import running

# A schema cannot say which bytes make an image, so for random ones in a form the documented 422 is the right answer.
CONFIG = '[checks.positive_data_acceptance]\nexpected-statuses = ["200", "422"]\n'

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path, help="a finished run")
parser.add_argument("--schemathesis", default="schemathesis", help="its command")
parser.add_argument("--examples", type=int, default=500)
arguments = parser.parse_args()

with scratch() as work, running(*CNN, "serve", "--model", arguments.run) as server:
    (work / "schemathesis.toml").write_text(CONFIG)
    options = "--checks", "all", "--max-examples", str(arguments.examples), "--seed", "1"
    command = [arguments.schemathesis, "run", f"http://127.0.0.1:{server.port}/openapi.json", *options]
    sys.exit(subprocess.run(command, cwd=work).returncode)
