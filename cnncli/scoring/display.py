"""How a result shows itself at Python's prompt and in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape

from cnncli.support.text import printable

_MOST_ROWS = 50


class Displayed(ABC):
    """A dataclass that inherits this needs `repr=False`."""

    @abstractmethod
    def sentences(self) -> list[str]:
        """The result in words, the main point first."""

    @abstractmethod
    def table(self) -> Sequence[Sequence[object]]:
        """A header, and rows of details."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {printable(self.sentences()[0])}>"

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Sequence[object]) -> str:
            return "".join(f"<{tag}>{escape(printable(text))}</{tag}>" for text in texts)

        header, *rows = self.table()
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows[:_MOST_ROWS])
        rest = [f"{len(rows) - _MOST_ROWS:,} more rows are not shown."] * (len(rows) > _MOST_ROWS)
        return f"{tagged('p', self.sentences())}<table><tr>{tagged('th', header)}</tr>{body}</table>{tagged('p', rest)}"
