"""The names that people give to splits, in folders, files and cells."""

import re
from collections import defaultdict
from collections.abc import Iterable

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation|ate)?)?|dev(?!\d)|public[_ -]?test)"
    r"|(?P<test>(?:private[_ -]?)?test(?:ing)?|eval(?:uation)?|h[eo]ld[_ -]?out))"
    r"(?:[_ -]?(?:set|data|images?|imgs?|\d+))?",
    re.I,
)
# These mean the test split, except beside one that is called test.
_EITHER = re.compile(r"eval|h[eo]ld[_ -]?out", re.I)
# These are also everyday names of classes.
_EVERYDAY = ("train", "training", "valid", "dev")

Parts = tuple[str, ...]


def words(name: str) -> list[str]:
    """The lower-case words of a name such as `seg_train` or `trainLabels`."""
    return [word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word]


def split_named(name: str) -> str | None:
    """train, val or test, if `name` is one of the names that people give them."""
    match = _SPLIT_NAME.fullmatch(name.strip())
    return match.lastgroup if match else None


def splits_mentioned(name: str) -> list[str]:
    """The splits among the words of `name`, in order."""
    if whole := split_named(name):
        return [whole]
    parted = re.sub(r"(?i)(?<=train|.test)(?=val|test|list|labels?)", "_", re.sub(r"(?i)(h[eo]ld)[_ -]", r"\1", name))
    return list(dict.fromkeys(filter(None, map(split_named, words(parted)))))


def split_within(name: str) -> str | None:
    """The one split that a longer `name` mentions. `train_test_split` and `trainval` mention no single one."""
    mentioned = splits_mentioned(name)
    return mentioned[0] if len(mentioned) == 1 else None


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each of `names` that has one, where they stand side by side."""
    splits = {name: split for name in names if (split := split_within(name))}
    if "val" not in splits.values() and any(s == "test" and not _EITHER.search(name) for name, s in splits.items()):
        splits |= {name: "val" for name, split in splits.items() if split == "test" and _EITHER.search(name)}
    return splits


def folder_splits(folders: Iterable[Parts]) -> dict[Parts, str | None]:
    """The split that each of `folders`, given as the names that lead to it, lies in.

    A name alone is not enough, since `train`, `valid` and `test_tube` can be classes: its neighbours decide.
    """
    folders, siblings = set(folders), defaultdict(set)
    for parts in folders:
        for depth, name in enumerate(parts):
            siblings[parts[:depth]].add(name)
    found: dict[Parts, str] = {}
    for parent, names in siblings.items():
        splits = splits_among(names)
        if len(splits) < len(names) / 2 or (len(set(splits.values())) == 1 and len(splits) < len(names)):
            splits = {name: split for name, split in splits.items() if split_named(name)}
            if all(name.lower() in _EVERYDAY for name in splits) and len(splits) < 2:
                splits = {}
        found |= {(*parent, name): split for name, split in splits.items()}
    return {
        parts: next(filter(None, (found.get(parts[:depth]) for depth in range(len(parts), 0, -1))), None)
        for parts in folders
    }
