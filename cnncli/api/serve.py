"""Putting a model behind HTTP."""

from cnncli.runs.model import ModelSource, find_model
from cnncli.runtime.serving.limits import Limits
from cnncli.runtime.task import Thresholds
from cnncli.support.progress import reporting


def serve(
    model: ModelSource = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    min_confidence: float | None = None,
    thresholds: Thresholds = None,
    always_answer: bool | None = None,
    tta: bool = False,
    limits: Limits | None = None,
    device: str = "auto",
) -> None:
    """Answer over HTTP until Ctrl-C or SIGTERM.

    Args:
        model: A run, a model file or a loaded model; by default the newest finished run.
        host: The address to listen on. On any but a loopback one, requests need a token: CNN_TOKEN, or a new one.
        port: 0 takes any free one.
        min_confidence: As in `Model.predict`.
        thresholds: As in `Model.predict`.
        always_answer: As in `Model.predict`.
        tta: As in `Model.predict`.
        limits: On bodies, pixels, waiting images and slow clients.
        device: With auto or cpu it runs on ONNX Runtime, without importing torch. Name a GPU to use it.
    """
    from cnncli.runtime.serving.batcher import ServedModel
    from cnncli.runtime.serving.service import run
    from cnncli.runtime.web.server import Server

    with reporting():
        found = find_model(model, device)
        name = (found.run.path if found.run else found.file).resolve().name
        served = ServedModel(found, name, found.rules(min_confidence, thresholds, always_answer), tta)
        run(Server(host, port), served, limits or Limits())
