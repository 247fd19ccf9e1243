"""Sinks for experiment trackers. Each writes to the script's active run, or else starts its own."""

import sys
import time
from collections.abc import Mapping


class WeightsAndBiases:
    """A sink for Weights & Biases. `project` and `name` are for a run that it starts."""

    def __init__(self, project: str | None, name: str | None) -> None:
        import wandb

        self._is_ours = wandb.run is None
        self._run = wandb.run or wandb.init(project=project, name=name)
        self._names: set[str] = set()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Log the values against a metric called `step`.

        The client's own step only counts up, and it would drop the values of an earlier one.
        """
        for name in values.keys() - self._names:
            self._run.define_metric(name, step_metric="step")
            self._names.add(name)
        self._run.log({"step": step, **values})

    def close(self) -> None:
        """Finish the run, unless it is the script's."""
        if self._is_ours:
            self._run.finish(exit_code=int(_has_failed()))


class MLflow:
    """A sink for MLflow. `experiment` and `name` are for a run that it starts."""

    def __init__(self, experiment: str | None, name: str | None) -> None:
        import mlflow

        active = mlflow.active_run()
        self._is_ours = active is None
        if self._is_ours and experiment:
            mlflow.set_experiment(experiment)
        self._id = (active or mlflow.start_run(run_name=name)).info.run_id
        # The active run is a thread's own, and `write` is called from another.
        self._client = mlflow.MlflowClient()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Log the values as metrics, in one request."""
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(*item, now, step) for item in values.items()])

    def close(self) -> None:
        """End the run, unless it is the script's or the script has ended it."""
        import mlflow

        active = mlflow.active_run()
        if self._is_ours and active is not None and active.info.run_id == self._id:
            mlflow.end_run("FAILED" if _has_failed() else "FINISHED")


#: By the scheme that names each in `log_to`, which is also its module and its extra.
TRACKERS: dict[str, type[WeightsAndBiases | MLflow]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}


def _has_failed() -> bool:
    """Whether an exception is ending the run, in a `with` block or at the exit of the process."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(sys.exception() or uncaught, (Exception, KeyboardInterrupt))
