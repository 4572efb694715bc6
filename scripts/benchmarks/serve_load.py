"""What the server's benchmarks share: running a server on loopback, and loading it with wrk."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil
from measure import scratch

_WRK_SCRIPT = """
local requests, turn = {}, 0
function init(args)
  for number = 1, tonumber(args[2]) do
    local file = io.open(args[1] .. "/" .. number, "rb")
    requests[number] = wrk.format("POST", "/predict", {["Content-Type"] = args[3]}, file:read("*a"))
    file:close()
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local errors = summary.errors
  print(string.format("[%f, %f, %f, %d]", (summary.requests - errors.status) / summary.duration * 1e6,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000, errors.status + errors.read + errors.timeout))
end
"""


@dataclass(frozen=True)
class Running:
    process: psutil.Process
    port: int
    ready_seconds: float


@dataclass(frozen=True)
class Load:
    per_second: float
    p50: float  # in ms
    p99: float
    failures: int


def some_photos(folder: Path, count: int = 200) -> list[Path]:
    photos = sorted(folder.rglob("*.jpg"))
    return photos[:: max(1, len(photos) // count)][:count]


def call(port: int, method: str, path: str, body: bytes | None = None, kind: str = "image/jpeg") -> tuple[int, bytes]:
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request(method, path, body, {"Content-Type": kind})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


@contextmanager
def running(*command: object) -> Iterator[Running]:
    """A server that takes --port, from when its /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with scratch() as work, (work / "log").open("w") as log:
        started = time.perf_counter()
        process = psutil.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            while process.poll() is None and time.perf_counter() < started + 180:
                with suppress(OSError):
                    if call(port, "GET", "/health")[0] == 200:
                        break
                time.sleep(0.02)
            else:
                sys.exit(f"{command} did not start:\n{(work / 'log').read_text()[-3000:]}")
            yield Running(process, port, time.perf_counter() - started)
        finally:
            family = [process, *process.children(recursive=True)] if process.poll() is None else []
            for member in family:
                with suppress(psutil.Error):
                    member.kill()
            psutil.wait_procs(family, timeout=1)


def wrk(port: int, bodies: list[bytes], kind: str, connections: int, seconds: int) -> Load:
    """Post the `bodies` in turn, on each connection as soon as its last answer has come."""
    with scratch() as work:
        (work / "post.lua").write_text(_WRK_SCRIPT)
        for number, body in enumerate(bodies, 1):
            (work / str(number)).write_bytes(body)
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "60s", "-s", str(work / "post.lua")]
        command = ["wrk", *options, f"http://127.0.0.1:{port}", "--", str(work), str(len(bodies)), kind]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return Load(*json.loads(output.splitlines()[-1]))
