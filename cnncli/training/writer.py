"""Keeping a run's folder up to date while it trains. Only the main process has a writer."""

import json

from cnncli.config.loading import to_yaml
from cnncli.data.dataset import Dataset
from cnncli.reports.contact_sheets import encoded
from cnncli.runs.board import Board
from cnncli.runs.folder import Run
from cnncli.runs.split_file import write_split
from cnncli.support import files
from cnncli.training.plan import RunPlan
from cnncli.training.preview import augmented_sheet
from cnncli.training.state import EpochRecord


class RunWriter:
    def __init__(self, run: Run, plan: RunPlan, dataset: Dataset, history: list[EpochRecord]) -> None:
        """Write what is settled, and the `history` so far in place of whatever an interrupted attempt left."""
        if run.is_staged and not run.model_file.exists():  # the best so far, unless the extension finds a better one
            files.write(run.model_file, Run(run.path).model_file.read_bytes())
        files.write(run.config_file, config := to_yaml(plan.config))
        write_split(run, dataset)
        self.run, self.board, self.epochs_written = run, Board(run, afresh=True), 0
        self.board.config(config)
        self.board.picture("train", "training_images", encoded(augmented_sheet(dataset, plan.config, 16)))
        self.write_history(history)

    def write_history(self, history: list[EpochRecord]) -> None:
        lines = [record.to_json() for record in history]
        files.write(self.run.metrics_file, "".join(json.dumps(line) + "\n" for line in lines))
        for line in lines[self.epochs_written :]:
            self.board.epoch(line)
        self.epochs_written = len(lines)
