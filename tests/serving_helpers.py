"""Servers on loopback, in this process or in their own."""

import io
import json
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.client import HTTPResponse

import httpx
from helpers import picture

from cnncli.runtime.engine import OnnxEngine
from cnncli.runtime.predictor import Predictor
from cnncli.runtime.serving import service
from cnncli.runtime.serving.batcher import ServedModel
from cnncli.runtime.serving.limits import Limits
from cnncli.runtime.web.server import Server


def encoded(image, form="PNG"):
    image.save(file := io.BytesIO(), form)
    return file.getvalue()


def png(kind=0, seed=0, size=(16, 16)):
    return encoded(picture(kind, seed, size))


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Gated(Predictor):
    """A run's model that answers only while its `gate` is set, and notes the size of each batch."""

    def __init__(self, run):
        super().__init__(OnnxEngine(run.onnx_file))
        self.gate, self.batches, self.failure = threading.Event(), [], None
        self.gate.set()

    def answers(self, paths, *rest):
        self.batches.append(len(paths))
        assert self.gate.wait(60)
        if self.failure:
            raise self.failure
        return super().answers(paths, *rest)


@contextmanager
def serving(predictor, rules=None, **limits):
    """A client of a server for this model."""
    server, model = Server(), ServedModel(predictor, "pets", predictor.rules(**rules or {}))
    thread = threading.Thread(target=service.run, args=[server, model, Limits(**limits)], daemon=True)
    thread.start()
    with client_of(f"http://127.0.0.1:{server.port}") as client:
        assert client.get("/health").json() == {"status": "ready"}
        try:
            yield client
        finally:
            server.stop()
    thread.join(30)
    assert not thread.is_alive()


def client_of(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)  # loading certificates is slow


@contextmanager
def server_process(*command, **options):
    """The process, and a client of it."""
    words = [*map(str, command), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            line = process.stderr.readline()
            url = re.search(r"http://127\.0\.0\.1:\d+", line)
            assert url, line + process.communicate(timeout=30)[1]
            with client_of(url[0]) as client:
                yield process, client
        finally:
            process.kill()


def connect(client, sent=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    connection.sendall(sent)
    return connection


def head(length, *more):
    return "\r\n".join(
        ["POST /predict HTTP/1.1", "Host: localhost", f"Content-Length: {length}", *more, "", ""]
    ).encode()


def reply(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def metric(client, sample):
    found = re.search(rf"^{re.escape(sample)} (\S+)", client.get("/metrics").text, re.M)
    return float(found[1]) if found else 0
