"""Any image that the product can read, as a JPEG that a browser can show."""

import io
import os

from fastapi import HTTPException, Request, Response
from PIL import Image

from cnncli.runtime.errors import UnreadableImage
from cnncli.runtime.pixels import Preprocessing, load_clipped
from cnncli.support.files import digest


def thumbnail_response(request: Request, path: str, look: Preprocessing) -> Response:
    """The image at `path`, fitted into the square of `look`; or word that the copy which `request` has is current."""
    try:
        stat = os.stat(path)
        tag = f'"{digest(f"{stat.st_size} {stat.st_mtime_ns} {look}".encode())}"'
        headers = {"ETag": tag, "Cache-Control": "private, no-cache"}
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304, headers=headers)
        picture = load_clipped(path, look)
    except (OSError, UnreadableImage) as error:
        raise HTTPException(404, f"The image cannot be read: {error}") from None
    width, height = look.scaled_size(*picture.size)
    left, top = (look.width - width) // 2, (look.height - height) // 2
    jpeg = io.BytesIO()
    Image.fromarray(picture.pixels[top : top + height, left : left + width]).save(jpeg, "jpeg", quality=88)
    return Response(jpeg.getvalue(), media_type="image/jpeg", headers=headers)
