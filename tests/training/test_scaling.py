"""Many processes, on loopback; archives; and sweeps."""

import io
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import BACKBONE, cnn, cnn_json, config, last_weights, picture, written
from platform_helpers import needs_gloo
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cnncli
from cnncli import Run, UserError
from cnncli.config.loading import load_config

pytestmark = pytest.mark.usefixtures("quick")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, *flags, command, **environment):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        *flags,
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen(
        [*launcher, "-m", "cnncli", "train", *command], env=os.environ | loopback | environment,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    )  # fmt: skip


def assert_same_to_rounding(one, other):
    for name, value in last_weights(one).items():
        np.testing.assert_allclose(last_weights(other)[name], value, atol=1e-4)
    losses = [[line["val_loss"] for line in Run(Path(run)).history] for run in (one, other)]
    np.testing.assert_allclose(*losses, atol=1e-4)


@needs_gloo
def test_two_processes_match_one_and_a_run_resumes_on_another_number(pets):
    # 81 training and 9 validation images: neither the batches nor the validation split divide by two.
    values = config(pets, augment={"rotate": 20, "flip": "both"}, optimizer="sgd", batch_size=9, accumulate=2)
    one, two = cnncli.train(values), cnncli.train(values, processes=2)
    assert_same_to_rounding(one, two)
    assert two.result["val"]["images"] == 9
    more = ["train.epochs=4"]
    assert_same_to_rounding(
        cnncli.train(resume=one, overrides=more, processes=2), cnncli.train(resume=two, overrides=more)
    )


@pytest.mark.skipif(os.name == "nt", reason="names the loopback interface")
def test_two_nodes_with_their_own_caches_fine_tune_one_run(pets, backbone_weights, tmp_path):
    file, port = (
        written(config(pets, [{"pretrained": BACKBONE}], data={"size": 32}, epochs=1, lr=1e-4, batch_size=32)),
        free_port(),
    )
    nodes = [
        torchrun(
            port,
            "--nnodes=2",
            f"--node-rank={rank}",
            command=[file],
            CNN_CACHE_DIR=str(tmp_path / f"cache{rank}"),
            OMP_NUM_THREADS="1",
        )
        for rank in range(2)
    ]
    outputs = [node.communicate(timeout=240)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert ["Epoch 1" in output for output in outputs] == [True, False]
    (run,) = map(Run, Path("runs").iterdir())
    assert [line["epoch"] for line in run.history] == [0, 1]
    assert run.is_finished
    assert all(list(tmp_path.glob(f"cache{rank}/arrays/*.rows")) for rank in range(2))


@pytest.mark.skipif(os.name == "nt", reason="names the loopback interface")
def test_a_killed_worker_resumes_by_itself_under_torchrun(pets):
    file = written(config(pets, optimizer="sgd", epochs=25))
    launcher = torchrun(free_port(), "--nproc-per-node=2", "--max-restarts=1", command=[file])
    while not Path("runs/config/checkpoint.safetensors").exists() and launcher.poll() is None:
        time.sleep(0.02)
    psutil.Process(launcher.pid).children()[-1].send_signal(signal.SIGKILL)
    output = launcher.communicate(timeout=240)[0]
    assert (launcher.returncode, "Resuming" in output, os.listdir("runs")) == (0, True, ["config"]), output
    assert_same_to_rounding("runs/config", cnncli.train(file))


def test_a_process_that_dies_before_it_joins_is_an_error_and_no_hang(pets, monkeypatch):
    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: popen([sys.executable, "-c", "exit(1)"], **options))
    with pytest.raises(cnncli.CnnError, match="ended early"):
        cnncli.train(config(pets), processes=2, device="cpu")


def png(kind, seed):
    file = io.BytesIO()
    picture(kind, seed).save(file, "PNG")
    return file.getvalue()


def write_parquet(split, seeds):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"img": {"bytes": png(seed % 2, seed), "path": None}, "label": seed % 2} for seed in seeds]
    features = (
        '{"info": {"features": {"img": {"_type": "Image"}, "label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}'
    )
    Path("set/data").mkdir(parents=True, exist_ok=True)
    pq.write_table(
        pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": features}),
        f"set/data/{split}-00000-of-00001.parquet",
    )


def write_shard(split, seeds):
    Path("set").mkdir(exist_ok=True)
    with tarfile.open(f"set/{split}-000.tar", "w") as shard:
        for seed in seeds:
            for suffix, content in (("png", png(seed % 2, seed)), ("cls", (b"cat", b"dog")[seed % 2])):
                member = tarfile.TarInfo(f"../{seed}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize(
    ("write", "library", "extra"), [(write_parquet, "pyarrow", "parquet"), (write_shard, "webdataset", "webdataset")]
)
def test_archives_train_and_their_missing_library_gives_the_install_command(write, library, extra, monkeypatch):
    write("train", range(30)), write("test", range(30, 36))
    with monkeypatch.context() as hidden:
        for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
            hidden.setitem(sys.modules, name, None)
        with pytest.raises(UserError, match=rf"pip install .*\[{extra}\]"):
            cnncli.train(config("set"))
    run = cnncli.train(config("set"))
    assert (cnncli.load(run).classes, run.result["test"]["images"], run.result["test"]["accuracy"]) == (
        ["cat", "dog"],
        6,
        1,
    )
    write("test", range(40, 44))
    assert cnncli.evaluate("set", model=run).scores.images == 4


def test_a_sweep_improves_on_its_start_survives_bad_trials_and_resumes(pets):
    search = {
        "train.lr": {"min": "1e-3", "max": "1e-1", "log": True},
        "model.0.conv.kernel": [3, 99],
        "model.0.conv.filters": {"min": 2, "max": 6},
    }
    file = written(config(pets, lr=1e-9, epochs=2) | {"sweep": {"search": search}})
    first = cnn_json("sweep", file, "--trials", 3, "--out", "runs/sweep")["trials"]
    trials = cnncli.sweep(file, out="runs/sweep", overrides={"sweep.trials": 8}).trials
    assert sorted(trial.number for trial in trials) == list(range(8))
    assert all(earlier in map(vars, trials) for earlier in first)
    assert all((trial.state == "failed") == (trial.settings.get("model.0.conv.kernel") == "99") for trial in trials)
    assert any("shrinks to nothing" in (trial.error or "") for trial in trials)
    assert trials[0].score > next(trial.score for trial in trials if trial.number == 0)
    assert load_config("runs/sweep/best.yaml").train.lr == trials[0].settings["train.lr"]
    best = Run(Path(f"runs/sweep/trial-{trials[0].number}"))
    assert ("test" in best.result, best.onnx_file.exists(), best.report_file.exists()) == (False, False, False)
    assert "_hparams_/session_start_info" in EventAccumulator(str(best)).Reload().PluginTagToContent("hparams")
    assert "no finished run" in cnn("evaluate", status=2).stderr
    assert "not one run" in cnn("train", "--resume", "runs/sweep", status=2).stderr


def test_workers_share_a_sweep_and_poor_trials_are_pruned(pets):
    file = written(config(pets, epochs=4) | {"sweep": {"search": {"train.lr": [1e-9, 0.01]}, "trials": 12}})
    worker = subprocess.Popen(
        [sys.executable, "-m", "cnncli", "sweep", file, "--out", "sweep", "--trials", "5"], stdout=subprocess.DEVNULL
    )
    while not Path("sweep/trial-0").exists() and worker.poll() is None:
        time.sleep(0.05)
    trials = cnncli.sweep(file, out="sweep").trials
    assert worker.wait() == 0
    assert len({trial.number for trial in trials}) == len(trials) >= 12
    assert {float(trial.settings["train.lr"]) for trial in trials if trial.state == "pruned"} == {1e-9}


def test_a_sweep_has_a_default_search_and_checks_its_keys(pets):
    assert "train.lr" in cnn("sweep", written(config(pets, epochs=1)), "--trials", 2).stdout
    for key in ("train.lrr", "data.test"):
        assert key in cnn("sweep", written(config(pets) | {"sweep": {"search": {key: [0.1]}}}), status=2).stderr
