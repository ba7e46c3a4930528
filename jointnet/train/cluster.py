"""Which launcher started this process, and the number of devices and nodes that follows from it."""

import os
from subprocess import Popen
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from jointnet.train.trainer_options import TrainerOptions
from jointnet.utils.errors import UserError

FIRST_RESERVED_SLURM_STEP_ID = 0xFFFFFFF0
"""Slurm gives ids from here to the batch script and to salloc's shell, which are single processes."""


class _SrunEnvironment(SLURMEnvironment):
    """Lightning's checks require --ntasks-per-node, and compare with the allocation instead of the step."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def _is_multi_task_srun_step() -> bool:
    """A batch script inherits SLURM_NTASKS too, and `srun --pty` runs a shell in one task only."""
    step_id = os.environ.get("SLURM_STEP_ID", os.environ.get("SLURM_STEPID", ""))
    is_step = step_id.isdecimal() and int(step_id) < FIRST_RESERVED_SLURM_STEP_ID
    return is_step and "SLURM_PTY_PORT" not in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1


def resolve_cluster_options(options: TrainerOptions) -> dict[str, Any]:
    """Return the Trainer's `plugins` for the cluster, and `devices` and `num_nodes` if a launcher started the ranks."""
    environment: Any
    if TorchElasticEnvironment.detect():
        launcher = "torchrun"
        environment = TorchElasticEnvironment()
        node_count = int(os.environ["GROUP_WORLD_SIZE"])
    elif _is_multi_task_srun_step():
        launcher = "srun"
        environment = _SrunEnvironment(auto_requeue=False)
        node_count = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ["SLURM_NNODES"])
    elif (options.num_nodes or 1) > 1 and "MASTER_ADDR" not in os.environ:
        raise UserError(
            f"trainer.num_nodes={options.num_nodes}: needs a process per node. Launch with srun or torchrun."
        )
    else:
        return {"plugins": [LightningEnvironment()] if "SLURM_NTASKS" in os.environ else []}
    world_size = environment.world_size()
    if world_size % node_count:
        raise UserError(f"{launcher}: {world_size} processes on {node_count} nodes. Start equally many on each node.")
    devices = world_size // node_count if options.devices in (None, "auto") else options.devices
    return {"plugins": [environment], "devices": devices, "num_nodes": options.num_nodes or node_count}


def check_world_size(trainer: Trainer, cluster_options: dict[str, Any]) -> None:
    """Refuse a number of devices other than the number of processes, with which DDP hangs or trains on one device."""
    if "devices" in cluster_options:
        process_count = cluster_options["plugins"][0].world_size()
        if trainer.num_devices * trainer.num_nodes != process_count:
            raise UserError(
                f"trainer.devices={trainer.num_devices} with trainer.num_nodes={trainer.num_nodes}: the launcher "
                f"started {process_count} processes. Start one process per device, or remove these options."
            )


def get_spawned_ranks(trainer: Trainer) -> list[Popen[bytes]]:
    """Return Lightning's list of the ranks that this process has started."""
    return getattr(trainer.strategy.launcher, "procs", [])


def is_spawned_rank(trainer: Trainer) -> bool:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return isinstance(environment, LightningEnvironment) and trainer.local_rank > 0
