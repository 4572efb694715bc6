"""What a session tells the page, and what the page tells it."""

from dataclasses import dataclass, field

from cnncli.data.origins import Origin
from cnncli.labelling.ledger import Loss


@dataclass(frozen=True)
class Card:
    """One image to decide on."""

    id: str
    name: str
    labels: tuple[str, ...] | None  # None until it is labelled
    origin: Origin | None
    suggestion: tuple[str, ...] | None  # None until the model can make one
    confidence: float | None
    related: list[str] = field(default_factory=list)  # the ids of unlabelled shots that go with it
    is_random: bool = False
    conflict: tuple[str, ...] | None = None  # the other label that a related shot has


@dataclass(frozen=True)
class Screen:
    cards: list[Card]
    total: int  # how many more such cards there are, these included


@dataclass(frozen=True)
class Answer:
    """A person's decision on a card."""

    id: str
    labels: tuple[str, ...] | None  # None: the image is not usable
    was: tuple[str, ...] | None = None  # the labels that the person saw on it
    related: tuple[str, ...] = ()


@dataclass(frozen=True)
class Saved:
    step: str  # for undoing it
    overruled: list[str] = field(default_factory=list)  # ids that someone else labelled first, and that keep that label


@dataclass(frozen=True)
class ClassCount:
    name: str
    by_people: int
    by_model: int


@dataclass(frozen=True)
class Estimate:
    """The share of images whose whole label the model gets right, with its 95% interval."""

    accuracy: float
    interval: tuple[float, float]
    images: int
    is_random: bool  # on the random share alone, and not on the labels that came with the data


@dataclass(frozen=True)
class Status:
    images: int
    ready: int  # those with features
    unreadable: int
    unlabelled: int
    by_people: int
    by_model: int
    unusable: int
    skipped: int
    disputed: int
    classes: list[ClassCount]
    multi_label: bool
    can_suggest: bool
    estimate: Estimate | None
    until_estimate: int  # how many more random labels it takes
    failure: str | None
    loss: Loss | None
