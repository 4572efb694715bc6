from typing import Annotated

import typer

from cnncli.cli.options import AlwaysAnswer, Device, MinConfidence, Model, Threshold, Tta
from cnncli.runtime.serving.limits import Limits


def serve(
    model: Model = None,
    host: Annotated[str, typer.Option(metavar="NAME", help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8000,
    min_confidence: MinConfidence = None,
    threshold: Threshold = None,
    always_answer: AlwaysAnswer = None,
    tta: Tta = False,
    max_megabytes: Annotated[float, typer.Option(metavar="N", help="In a request's body.")] = Limits.megabytes,
    max_megapixels: Annotated[float, typer.Option(metavar="N", help="In an image.")] = Limits.megapixels,
    max_waiting: Annotated[int, typer.Option(metavar="N", help="Images that may wait.")] = Limits.waiting,
    max_seconds: Annotated[float, typer.Option(metavar="N", help="For a client to send a request.")] = Limits.seconds,
    device: Device = "auto",
) -> None:
    """Answer over HTTP, with a page to try pictures and the camera on."""
    from cnncli.api.serve import serve
    from cnncli.runs.model import find_model

    limits = Limits(max_megabytes, max_megapixels, max_waiting, max_seconds)
    found = find_model(model, device)
    serve(
        found,
        host=host,
        port=port,
        min_confidence=min_confidence,
        thresholds=found.card.task.parse_thresholds(threshold or ()),
        always_answer=always_answer,
        tta=tta,
        limits=limits,
    )
