"""Writing data sets in many layouts, and reading them back."""

import csv
import functools
import io
import os
import re
import shlex
from pathlib import Path

import pytest
from helpers import STACK, picture

from cnncli import UserError
from cnncli.config.loading import load_config
from cnncli.data.sources import scan

FRUIT = ("fig", "lime", "plum")


@functools.cache
def png(seed=0):
    file = io.BytesIO()
    picture(seed, seed, (8, 8)).save(file, "PNG")
    return file.getvalue()


def put(path, content=None):
    """Write a file; by default an image. Listing the data decodes none, so they need not differ."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png() if content is None else content.encode() if isinstance(content, str) else content)
    return path


def put_table(path, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return put(path, text.getvalue())


def put_classes(root, count=4, classes=FRUIT):
    for name in classes:
        for number in range(count):
            put(f"{root}/{name}/{number}.png")


def fruit(number):
    return FRUIT[number % 3]


def read(path="d", *settings, known=(), trained=None, **keys):
    paths = [str(each) for each in path] if isinstance(path, list) else str(path)
    return scan(load_config({"data": {"path": paths, **keys}, "model": STACK}, settings).data, known, trained)


def labels_of(manifest):
    """Each labelled image's split and labels, by its path from the current folder."""
    return {Path(os.path.relpath(s.path)).as_posix(): (s.split, *sorted(s.labels)) for s in manifest.labelled}


def summary(manifest):
    """The reading in brief: its classes, its splits' sizes, and whatever else differs from the plainest case."""
    found = manifest.reading.to_json()
    brief = {"classes": tuple(found["classes"]), **found["splits"], "multi": found["task"] == "multi"}
    brief |= {"unlabelled": found["unlabelled"], "groups": found["groups"]}
    brief["unused"] = sorted(map(os.path.basename, found["unused"]))
    return {key: value for key, value in brief.items() if value}


def advice(path="d", *settings, **keys):
    """The settings that a refusal offers, as a shell would pass them on."""
    with pytest.raises(UserError) as refusal:
        read(path, *settings, **keys)
    lines = (line.split("    ")[0] for line in re.findall(r"--set (.*)", str(refusal.value)))
    return [line.strip('"').replace('\\"', '"') if os.name == "nt" else shlex.split(line)[0] for line in lines]
