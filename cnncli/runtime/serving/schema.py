"""The bodies that the routes take and give, as OpenAPI describes them."""

from typing import Any

from pydantic import BaseModel, Field

from ..preprocessing import Preprocessing
from .limits import Limits
from .uploads import FIELD


class Refusal(BaseModel):
    error: str = Field(description="What is wrong, in words.")


class Unreadable(Refusal):
    path: str | None = Field(description="The uploaded file's name; null for an image sent as the body.")


class _Answer(BaseModel):
    path: str | None = Field(description="The uploaded file's name; null for an image sent as the body.")
    unfamiliar: bool = Field(description="The image is unlike those that the model learned from, so it gets no label.")
    probabilities: dict[str, float] = Field(description="For each class.")


class Prediction(_Answer):
    label: str | None = Field(description="Null if the model is unsure, or the image is unfamiliar.")
    confidence: float | None = Field(description="The label's probability; without a label, the highest one.")


class MultiLabelPrediction(_Answer):
    labels: list[str] = Field(description="Each class that reaches its threshold.")


class Health(BaseModel):
    status: str = "ready"


class ModelDescription(BaseModel):
    name: str = Field(description="The name of its run or file.")
    classes: list[str]
    multi_label: bool = Field(description="Whether an image gets any number of labels, and not one.")
    preprocessing: Preprocessing = Field(description="The server does this. Clients send their files as they are.")
    limits: Limits


_IMAGE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "required": [FIELD],
    "properties": {FIELD: {"type": "array", "minItems": 1, "items": _IMAGE}},
}

IMAGES_BODY = {
    "required": True,
    "description": f"An image as the body, or one or more as the multipart field `{FIELD}`.",
    "content": {
        "image/*": {"schema": _IMAGE | {"minLength": 1}},
        "multipart/form-data": {"schema": _FORM, "encoding": {FIELD: {"contentType": "image/*"}}},
    },
}


def refusals(reasons: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    """FastAPI's `responses` for these `reasons`, by status."""
    return {status: {"model": Refusal, "description": reason} for status, reason in reasons.items()}


def predict_responses(multi_label: bool, limits: Limits) -> dict[int | str, dict[str, Any]]:
    """All that POST /predict may answer, for a model that is or is not `multi_label`, under these `limits`."""
    answer: Any = MultiLabelPrediction if multi_label else Prediction
    return {
        200: {"model": answer | list[answer | Unreadable], "description": "A prediction; for several files, a list."},
        422: {
            "model": Unreadable,
            "description": f"The only image cannot be read, or has over {limits.megapixels:g} megapixels.",
        },
    } | refusals(
        {
            400: f"No image, a malformed form, or over {limits.waiting:,} files.",
            408: f"The request took over {limits.seconds:g} seconds to arrive.",
            413: f"The body is over {limits.megabytes:g} MB.",
            503: "The server is busy. Retry-After says when to try again.",
        }
    )
