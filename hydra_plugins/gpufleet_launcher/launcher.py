"""Runs each job of a multirun on the fleet, and brings its folder and return value back.

Every Hydra program imports this, so it imports the rest only when it launches.
"""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, filter_overrides, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

log = logging.getLogger(__name__)
_OF_SUBMITIT = ("timeout_min", "cpus_per_task", "gpus_per_node", "tasks_per_node", "mem_gb", "nodes")
_OF_A_JOB = {"vram": "resources.vram", "gpu_types": "resources.gpu_types"}
_OF_A_JOB |= {key: key for key in ("environment", "setup", "project", "max_parallel", "secrets", "datasets")}


class GpufleetLauncher(Launcher):
    def __init__(self, **settings: Any) -> None:
        self._settings = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        import submitit

        setup_globals()
        folder = Path(self._config.hydra.sweep.dir).absolute()
        within = str(folder.relative_to(Path.cwd())) if folder.is_relative_to(Path.cwd()) else None
        given: Any = self._settings
        executor = submitit.AutoExecutor(
            folder / ".submitit" / "%j", cluster="gpufleet", gpufleet_max_num_timeout=0
        )
        labels = [" ".join(filter_overrides(overrides)) for overrides in job_overrides]
        points = [{"slurm.array_task": n, "slurm.comment": label[:200]} for n, label in enumerate(labels)]
        keys = {key: given[name] for name, key in _OF_A_JOB.items() if given[name]} | given["job"]
        executor.update_parameters(
            **{name: given[name] for name in ("name", *_OF_SUBMITIT)},
            gpufleet_job=keys | ({"sweep": points} if len(points) > 1 else {}),
            gpufleet_fetch=[within] if within else [],
        )
        # Composed here, as the hosts have the configuration's files under another path.
        configs = [
            self._context.config_loader.load_sweep_config(self._config, list(one)) for one in job_overrides
        ]
        for number, config in enumerate(configs, start=initial_job_idx):
            with open_dict(config):
                config.hydra.job.num, config.hydra.sweep.dir = number, within or str(folder)
        jobs = executor.map_array(_runner(self._context, self._task, Singleton.get_state()), configs)
        for job, label in zip(jobs, labels, strict=True):
            log.info("gpufleet job %s: %s", job.get_info().get("JobID"), label)
        return [
            JobReturn(list(overrides), status=JobStatus.FAILED, _return_value=error)
            if (error := job.exception())
            else job.results()[0]
            for job, overrides in zip(jobs, job_overrides, strict=True)
        ]


def _runner(context: HydraContext, task: TaskFunction, state: Any) -> Callable[[DictConfig], JobReturn]:
    """Return a closure, which is pickled whole, so that the job's environment needs no gpufleet."""

    def run(config: DictConfig) -> JobReturn:
        import gpufleet

        Singleton.set_state(state)
        setup_globals()
        with open_dict(config):
            config.hydra.job.id, config.hydra.runtime.cwd = os.environ["GPUFLEET_JOB_ID"], os.getcwd()
        ended = run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
        # This raises what the task raised, so that its job shows as failed.
        if isinstance(value := ended.return_value, int | float):
            gpufleet.report(result=value)
        return ended

    return run


ConfigStore.instance().store(
    group="hydra/launcher",
    name="gpufleet",
    node={
        "_target_": f"{__name__}.GpufleetLauncher",
        "name": "${hydra.job.name}",
        **dict.fromkeys((*_OF_SUBMITIT, *_OF_A_JOB)),
        "job": {},
    },
    provider="gpufleet",
)
