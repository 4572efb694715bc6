"""The virtual environment that demo.py and test.py set up for themselves, in .venv."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def prepare(extras: str = "") -> Path:
    """Install the project if pyproject.toml has changed since the last time, and return the environment's Python."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything has checked)
        sys.exit("cnn needs Python 3.11 or newer.")
    folder = ROOT / ".venv"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = folder / f"installed{extras}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing into {folder}. The first time, this downloads torch and takes some minutes.", flush=True)
        if not python.exists():
            venv.create(folder, with_pip=True)
        run(python, "-m", "pip", "install", "--quiet", "--editable", f".{extras}")
        stamp.write_text(wanted)
    return python


def run(*command: object) -> None:
    """Run a command in the checkout, and stop with its status if it fails."""
    if status := subprocess.call([str(word) for word in command], cwd=ROOT):
        sys.exit(status)
