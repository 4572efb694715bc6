"""The routes."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from ..web.app import new_app
from . import schema
from .batcher import Batcher
from .metrics import Counting, Metrics
from .uploads import Receiver

_PAGES = Path(__file__).with_name("pages")
_CLIENT_LEFT = 499  # nginx's status for this. Only the metrics see it


def serving_app(batcher: Batcher, token: str | None) -> FastAPI:
    """The application for the `batcher`'s model. A `token` guards all but /health."""
    card, limits = batcher.model.predictor.card, batcher.limits
    receiver, metrics = Receiver(limits), Metrics(card.classes, lambda: batcher.waiting)
    guarded = schema.refusals({403: "The request comes from another site."} | ({401: "No token."} if token else {}))
    app = new_app("cnn serve", _PAGES, token, public=("/health",))
    app.add_middleware(Counting, metrics=metrics, routes=("/predict", "/model", "/health", "/metrics"))

    @app.post(
        "/predict",
        responses=schema.predict_responses(card.multi_label, limits) | guarded,
        openapi_extra={"requestBody": schema.IMAGES_BODY},
    )
    async def predict(request: Request) -> Response:
        """Name what images show, as `cnn predict --format json` does. Of several files, a bad one fails alone."""
        batcher.require_room()  # before the body is read, so that refusing is cheap
        try:
            async with receiver.uploads(request) as uploads:
                answers = await batcher.answer(uploads, request.is_disconnected)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        for answer in answers:
            metrics.count_answer(answer)
        if len(answers) > 1:
            return JSONResponse([answer.to_json() for answer in answers])
        return JSONResponse(answers[0].to_json(), 200 if answers[0].error is None else 422)

    @app.get("/model", responses=guarded)
    async def model() -> schema.ModelDescription:
        """The classes, the preprocessing and the server's limits."""
        return schema.ModelDescription(
            name=batcher.model.name,
            classes=card.classes,
            multi_label=card.multi_label,
            preprocessing=card.preprocessing,
            limits=limits,
        )

    @app.get("/health")
    async def health() -> schema.Health:
        """Answers once the model is ready. It needs no token."""
        return schema.Health()

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}} | guarded)
    async def prometheus_metrics() -> Response:
        """Requests, latency, answers by class, and the share of unfamiliar images."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return FileResponse(_PAGES / "docs.html")

    if token:
        app.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        app.openapi()["security"] = [{"token": []}]
        app.openapi()["paths"]["/health"]["get"]["security"] = []
    return app
