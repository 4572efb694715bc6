"""How much a server takes on."""

from dataclasses import asdict, dataclass

from ..errors import UserError

MILLION = 1_000_000

_BODIES_HELD = 8


@dataclass(frozen=True)
class Limits:
    """What a server refuses to go beyond.

    Args:
        megabytes: In one request's body. All requests together may hold eight times as much.
        megapixels: In one image.
        waiting: Images that wait for an answer, and files in one request.
        seconds: For a client to send its request, or to take the answer.
    """

    megabytes: float = 32
    megapixels: float = 70  # above a 64-megapixel phone photo
    waiting: int = 256
    seconds: float = 20

    def __post_init__(self) -> None:
        from ..formats import MAX_PIXELS  # not above, since `cnn --help` reads these defaults and needs no Pillow

        for name, value in asdict(self).items():
            if not 0 < value < float("inf"):
                raise UserError(f"The limit on {name} must be a number above 0, not {value}.")
        if self.pixels > MAX_PIXELS:
            raise UserError(f"No image of over {MAX_PIXELS // MILLION} megapixels can be read.")

    @property
    def body_bytes(self) -> int:
        return round(self.megabytes * MILLION)

    @property
    def held_bytes(self) -> int:
        return _BODIES_HELD * self.body_bytes

    @property
    def pixels(self) -> int:
        return round(self.megapixels * MILLION)
