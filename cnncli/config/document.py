"""Reading YAML into plain values that remember their lines.

Scalars stay text, for the schema to convert: so `1e-3` is a number where one is wanted, and `no` or `010`
is a name where a name is wanted.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cnncli.layers.options import Location
from cnncli.runtime.errors import UserError

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000  # with aliases expanded
MAX_DEPTH = 40


@dataclass
class Document:
    name: str
    values: Any = None
    origins: dict[Location, str] = field(default_factory=dict)  # such as "net.yaml:12", for each key
    in_memory: dict[str, Any] = field(default_factory=dict)  # arrays or a Dataset for each split, in place of paths
    file: Path | None = None

    def origin(self, location: Location) -> str:
        """Where the nearest thing to this location was written."""
        found: Location = ()
        for key in location:  # a key that a short form leaves out is skipped
            found = (*found, key) if (*found, key) in self.origins else found
        return self.origins.get(found, self.name)


def parse(text: str | bytes, name: str) -> Document:
    if len(text) > MAX_BYTES:
        raise UserError(f"{name}: a config may have at most {MAX_BYTES:,} bytes.")
    document = Document(name)
    try:
        _check_nesting(text, name)
        if (root := yaml.compose(text, yaml.SafeLoader)) is not None:
            document.values = _convert(root, (), document, [0])
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        advice = "Indent with spaces, not tabs." if "\\t" in str(error) else "Check indents, colons and brackets."
        if "escape" in str(error):
            advice = "Put a path with backslashes in single quotes."
        raise UserError(f"{name}:{mark.line + 1 if mark else 1}: not valid YAML: {error.problem}. {advice}") from None
    except yaml.YAMLError:
        raise UserError(f"{name}: not a YAML text. Save it as UTF-8.") from None
    return document


def _check_nesting(text: str | bytes, name: str) -> None:
    """Refuse early what would overflow the parser's recursion."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_limits(count, depth, name)


def _check_limits(count: int, depth: int, where: str) -> None:
    if count > MAX_VALUES:
        raise UserError(f"{where}: the config is past the limit of {MAX_VALUES:,} values, aliases included.")
    if depth > MAX_DEPTH:
        raise UserError(f"{where}: the config is nested past the limit of {MAX_DEPTH} levels.")


def _convert(node: yaml.Node, location: Location, document: Document, count: list[int], depth: int = 0) -> Any:
    def where(node: yaml.Node) -> str:
        return f"{document.name}:{node.start_mark.line + 1}"

    def child(key: str | int, anchor: yaml.Node, value: yaml.Node) -> Any:
        document.origins[(*location, key)] = where(anchor)
        return _convert(value, (*location, key), document, count, depth + 1)

    count[0] += 1
    _check_limits(count[0], depth, where(node))
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [child(index, item, item) for index, item in enumerate(node.value)]
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{where(key)}: a key must be a plain word.")
        if key.value in own:
            first = document.origins[(*location, key.value)].rpartition(":")[2]
            raise UserError(f"{where(key)}: {key.value!r} is repeated from line {first}. Keep one of the two.")
        if key.tag.endswith(":merge"):
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise UserError(f"{where(key)}: `<<` merges only mappings.")
                merged = _convert(source, location, document, count, depth + 1) | merged
        else:
            own[key.value] = child(key.value, key, value)
    return merged | own
