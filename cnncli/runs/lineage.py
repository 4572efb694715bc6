"""`seen.npz`: the signatures of all images that a model, and every model that it grew from, was trained on."""

from pathlib import Path

import numpy as np

from cnncli.config.loading import load_config
from cnncli.data.dataset import Earlier
from cnncli.data.signatures import NO_SIGNATURES, SIGNATURE, are_among
from cnncli.runs.answers import read_answers, read_arrays
from cnncli.runs.folder import Run
from cnncli.runs.split_file import SEEN, read_split, splits_by_content


def read_lineage(run: Run, with_head: bool = True) -> np.ndarray:
    """All that the run's model has learnt from. Only a fitted head learns validation images."""
    splits = learnt_splits(run) if with_head else ("train",)
    own = np.concatenate(list((read_arrays(run.path / SEEN, *splits) or {"train": _from_split_file(run)}).values()))
    ancestors = read_ancestors(run)
    return np.concatenate([own, ancestors[~are_among(ancestors, own)]]) if len(ancestors) else own


def read_ancestors(run: Run) -> np.ndarray:
    """All that the models before the run's own had learnt from."""
    if stored := read_arrays(run.path / SEEN, "ancestors"):
        return stored["ancestors"]
    # Runs of format 1 kept no such record, so their ancestors are asked for as long as they exist.
    found, visited = [NO_SIGNATURES], {run}
    while run.config_file.exists() and (parent := load_config(run.config_file).train.start_from):
        if (run := Run(Path(parent))) in visited:
            break
        visited.add(run)
        found.append(_from_split_file(run))
    return np.concatenate(found)


def read_earlier(run: Run, classes: list[str], is_resumed: bool, with_head: bool = True) -> Earlier:
    """What a `run` with these `classes` hands on: to itself if it `is_resumed`, else to a run that grows from it."""
    ancestors = read_ancestors(run) if is_resumed else read_lineage(run, with_head)
    return Earlier(classes, splits_by_content(read_split(run)), ancestors, is_resumed)


def learnt_splits(run: Run) -> tuple[str, ...]:
    answers = read_answers(run)
    return ("train", "val") if answers and answers.includes_val else ("train",)


def _from_split_file(run: Run) -> np.ndarray:
    lines = [line for line in read_split(run) if line.split == "train"]
    found = np.zeros(len(lines), SIGNATURE)
    found["hash"], found["fingerprint"] = [line.hash for line in lines], [line.fingerprint for line in lines]
    return found


def was_trained_in_memory(run: Run) -> bool:
    """Whether its data were arrays or a `Dataset`, which cannot be read again."""
    return not load_config(run.config_file).data.paths
