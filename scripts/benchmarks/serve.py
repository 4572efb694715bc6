"""`cnn serve` under wrk, beside LitServe on the same weights and beside `cnn predict` in bulk."""

import argparse
import base64
import json
import os
import subprocess
import sys
import time
from math import ceil
from pathlib import Path

from measure import CNN, HERE, describe_machine, scratch, show
from serve_load import Load, call, running, some_photos, wrk

CONNECTIONS = 32
CORES = os.cpu_count() or 1
LITSERVE_SETTINGS = [(1, 16), (CORES, 1), (CORES, 4), (CORES, 16)]  # workers, and the largest batch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of JPEGs")
parser.add_argument("runs", type=Path, nargs="+", help="finished runs")
parser.add_argument("--litserve-python", default=sys.executable, help="a Python that has LitServe")
parser.add_argument("--seconds", type=int, default=10, help="of load, for each server")
parser.add_argument("--settings", type=int, default=len(LITSERVE_SETTINGS), help="how many of LitServe's to try")
arguments = parser.parse_args()
photos = [photo.read_bytes() for photo in some_photos(arguments.photos)]
as_json = [json.dumps({"image": base64.b64encode(photo).decode()}).encode() for photo in photos]


def under_load(port: int, bodies: list[bytes], kind: str) -> Load:
    for body in bodies[:8]:
        status, answer = call(port, "POST", "/predict", body, kind)
        assert status == 200 and json.loads(answer)["probabilities"], answer
    return wrk(port, bodies, kind, CONNECTIONS, arguments.seconds)


def bulk_rate(run: Path, images: int) -> float:
    """From its first answer to its last, so that starting up does not count against it."""
    with scratch() as work:
        for number, photo in enumerate(photos):
            (work / f"{number}.jpg").write_bytes(photo)
        command = [*CNN, "predict", *[work] * ceil(images / len(photos)), "--model", run, "--format", "json"]
        with subprocess.Popen([*command, "--device", "cpu"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
            times = [time.perf_counter() for _ in job.stdout]
    return (len(times) - 1) / (times[-1] - times[0])


def show_load(run: Path, server: str, load: Load) -> None:
    show(run.name, server, f"{load.per_second:,.1f}", f"{load.p50:,.1f}", f"{load.p99:,.1f}", load.failures)


describe_machine()
show("Model", "Server", "Requests a second", "p50, ms", "p99, ms", "Failed")
summaries = []
for run in arguments.runs:
    with running(*CNN, "serve", "--model", run, "--device", "cpu") as server:
        show_load(run, "cnn, one client", wrk(server.port, photos, "image/jpeg", 1, 2))
        show_load(run, "cnn", ours := under_load(server.port, photos, "image/jpeg"))
    bulk = bulk_rate(run, ceil(ours.per_second * arguments.seconds))
    summary = f"{run.name}: ready in {server.ready_seconds:.2f} s; {ours.per_second / bulk:.0%} of {bulk:,.1f} in bulk"
    rates = []
    for workers, batch in LITSERVE_SETTINGS[: arguments.settings]:
        with running(arguments.litserve_python, HERE / "serve_litserve.py", run, workers, batch) as peer:
            theirs = under_load(peer.port, as_json, "application/json")
        show_load(run, f"LitServe, workers {workers}, batch {batch}", theirs)
        rates.append(theirs.per_second)
    summaries.append(summary + (f"; {ours.per_second / max(rates):.2f} times LitServe's best" if rates else ""))
show("\n" + "\n".join(summaries))
