"""`cnn predict -` and `--watch`, and what else is particular to the command."""

import csv
import json
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import CNN, cnn, folders, picture, save
from PIL import Image
from serving_helpers import encoded, png
from typer.testing import CliRunner

import cnncli
from cnncli.cli import app


@contextmanager
def predicting(run, *words):
    """The process, and a function that waits for its next answer."""
    command, lines = [*CNN, "predict", *words, "--model", run.path, "--format", "json"], queue.Queue()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        threading.Thread(target=lambda: [*map(lines.put, iter(process.stdout.readline, b""))], daemon=True).start()
        try:
            yield process, lambda: json.loads(lines.get(timeout=60))
        finally:
            process.kill()
            process.wait()


def said(answer):
    return Path(answer["path"]).name, answer.get("label", "error")


def test_each_path_on_stdin_is_answered_before_the_next_is_sent(run):
    with predicting(run, "-") as (process, next_answer):
        for kind, label in enumerate(("cat", "dog", "fox")):
            process.stdin.write(os.fsencode(save(picture(kind, 0), "é 1.png")) + b"\n")
            assert said(next_answer()) == ("é 1.png", label)
        process.stdin.write(b"absent.png\n")
        assert said(next_answer()) == ("absent.png", "error")
        process.stdin.close()
        assert process.wait(60) == 3


def test_a_long_list_from_windows_gives_an_answer_for_each_line_in_order(run):
    names = [str(save(picture(kind, 0), f"{'long ' * 30}{kind}.png")) for kind in range(3)] * 200
    text = "\r\n".join([*names[:5], "", *names[5:]]).encode("utf-8-sig")
    result = CliRunner().invoke(app, ["predict", "-", "--model", str(run.path), "--format", "json"], input=text)
    assert [said(json.loads(line)) for line in result.stdout.splitlines()] == list(
        zip(names, ["cat", "dog", "fox"] * 200, strict=True)
    )


def test_watch_answers_each_file_once_and_only_when_it_is_whole(run):
    save(picture(0, 0), "inbox/there.png")
    whole, bitmap = encoded(picture(1, 0, (32, 32)), "JPEG"), encoded(picture(2, 0), "BMP")
    with predicting(run, "inbox", "--watch", "--always-answer", "--copy-to", "inbox/sorted") as (_, next_answer):
        assert said(next_answer()) == ("there.png", "cat")
        Path("inbox/damaged.png").write_bytes(png()[:100])
        Path("inbox/slow.jpg").write_bytes(whole[:-200])
        Path("inbox/got.png.part").write_bytes(png(2))
        with open("inbox/reserved.bmp", "wb", buffering=0) as reserved:
            if sys.platform == "linux":  # it has its full size and would decode, but its writer is not done
                reserved.write(bitmap[:54].ljust(len(bitmap), b"\0"))
            time.sleep(1.2)
            reserved.seek(0)
            reserved.write(bitmap)
        with open("inbox/slow.jpg", "ab") as slow:
            slow.write(whole[-200:])
        os.rename("inbox/got.png.part", "inbox/got.png")
        save(picture(1, 0), "inbox/there.png")
        save(picture(0, 1), "inbox/day 2/new.png")
        assert dict(said(next_answer()) for _ in range(6)) == {
            "slow.jpg": "dog",
            "got.png": "fox",
            "reserved.bmp": "fox",
            "there.png": "dog",
            "new.png": "cat",
            "damaged.png": "error",
        }
    assert Path("inbox/sorted/cat/there.png").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-", "inbox"], "only input"),
        (["-", "--watch"], "takes folders"),
        (["absent", "--watch"], "takes folders"),
        (["inbox", "--watch", "--copy-to", "inbox"], "another folder"),
        (["inbox", "--watch", "--embeddings", "e.npz"], "never ends"),
        (["inbox", "--embeddings", "e.txt"], "must end in .npz"),
    ],
)
def test_what_cannot_be_combined_is_refused(run, words, message):
    folders("inbox", count=1)
    assert message in cnn("predict", *words, "--model", run.path, status=2).output


def test_copies_can_go_beside_their_inbox(run):
    save(picture(1, 0), "inbox/a.png")
    cnn("predict", "inbox", "--copy-to", ".", "--model", run.path)
    assert Path("dog/a.png").exists()


def test_an_unfamiliar_image_is_called_that_in_every_form(run):
    words = "predict", save(Image.new("RGB", (16, 16), "white"), "white.png"), save(picture(0, 0), "cat.png")
    words += "--model", run.path
    assert cnn(*words, "--copy-to", "sorted").stdout.startswith("white.png: unfamiliar")
    assert Path("sorted/unfamiliar/white.png").exists()
    rows = csv.DictReader(cnn(*words, "--format", "csv").stdout.splitlines())
    assert [(row["label"], row["unfamiliar"]) for row in rows] == [("", "true"), ("cat", "false")]
    assert "unfamiliar" not in cnn(*words, "--always-answer").output


def test_embeddings_are_saved_with_their_paths_and_replace_only_their_own_kind(run):
    paths = [str(save(picture(kind, 0), f"é{kind}.png")) for kind in range(3)]
    for _ in range(2):
        cnn("predict", paths[0], "absent.png", *paths[1:], "--embeddings", "e.npz", "--model", run.path, status=3)
    with np.load("e.npz") as saved:
        assert saved["paths"].tolist() == paths
        np.testing.assert_allclose(saved["embeddings"], cnncli.load(run).embed(paths), atol=1e-5)
    np.savez("mine.npz", paths=paths, embeddings=np.ones(3))
    assert "--force" in cnn("predict", *paths, "--embeddings", "mine.npz", "--model", run.path, status=2).output
    cnn("predict", *paths, "--embeddings", "mine.npz", "--model", run.path, "--force")
