"""The sinks for Weights & Biases and MLflow, with their real clients, offline."""

import json
import math
import os
import sys
from unittest import mock

import pytest
from harness.commands import run
from torch import nn, optim

from stoke_like import Stoke, StokeError
from stoke_like.monitoring.sinks import sinks_for


def stoke():
    return Stoke(nn.Linear(2, 1), lambda m: optim.SGD(m.parameters()), None, 4, verbose=False)


@pytest.fixture
def offline(tmp_path):
    """An environment in which neither client has an account, a server or anything to report."""
    own = {name: x for name, x in os.environ.items() if not name.startswith(("WANDB", "MLFLOW"))}
    own |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    own |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    own |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    own |= {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    own |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    with mock.patch.dict(os.environ, own, clear=True):
        yield


SCRIPT = """
import torch, wandb
from stoke_like import Stoke

def train(target):
    model = torch.nn.Linear(2, 1)
    with Stoke(model, torch.optim.SGD(model.parameters()), None, 4, verbose=False) as s:
        s.log_to(target)
        s.log({"loss": torch.tensor(0.5)}, step=7)
        s.log({"score": 2}, step=3)

train("wandb://digits/first")
assert wandb.run is None
with wandb.init(project="own", name="second") as own:
    train("wandb://")
    own.log({"later": 1})
"""


def wandb_run(file):
    """The project, the name and the history in an offline run's file."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, []
    # After a header of seven bytes, each record has one with its length in the fifth and sixth.
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        parts.append(Record.FromString(data[at + 7 : at + 7 + size]))
        at += 7 + size
    run = next(part.run for part in parts if part.HasField("run"))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in part.history.item}
        for part in parts
        if part.HasField("history")
    ]
    return (
        run.project,
        run.display_name,
        [{k: x for k, x in r.items() if k[0] != "_"} for r in rows],
    )


def test_wandb(offline, tmp_path):
    run([sys.executable, "-c", SCRIPT], cwd=tmp_path)
    history = [{"step": 7, "loss": 0.5}, {"step": 3, "score": 2}]
    assert sorted(map(wandb_run, tmp_path.glob("wandb/offline-run-*/*.wandb"))) == [
        ("digits", "first", history),
        ("own", "second", [*history, {"later": 1}]),
    ]


def test_mlflow(offline):
    import mlflow

    with pytest.raises(KeyError), stoke() as s:
        s.log_to("mlflow://digits/first")
        number = mlflow.active_run().info.run_id
        s.log({"loss": 0.5, "val/score": math.nan}, step=7)
        s.log({"loss": 0.25}, step=8)
        raise KeyError
    client = mlflow.MlflowClient()
    info, history = client.get_run(number).info, client.get_metric_history(number, "loss")
    assert [(metric.step, metric.value) for metric in history] == [(7, 0.5), (8, 0.25)]
    assert (info.run_name, info.status, mlflow.active_run()) == ("first", "FAILED", None)
    assert client.get_experiment(info.experiment_id).name == "digits"

    with mlflow.start_run() as own:
        with stoke() as s:
            s.log_to("mlflow://")
            s.log({"loss": 2})
        run = client.get_run(own.info.run_id)
        assert (run.data.metrics, run.info.status) == ({"loss": 2}, "RUNNING")

    client.delete_experiment(info.experiment_id)
    with stoke() as s, pytest.raises(StokeError, match="mlflow://digits could not be opened"):
        s.log_to("mlflow://digits")


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_other_ranks_only_check_that_the_client_is_installed(name, offline, monkeypatch):
    assert list(sinks_for(f"{name}://digits", tensorboard=False, writes=False)) == []
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(StokeError, match=rf"stoke_like\[{name}\]"):
        list(sinks_for(f"{name}://digits", tensorboard=False, writes=False))
