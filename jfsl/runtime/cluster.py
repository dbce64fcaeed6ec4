"""Several processes that share one sweep. Until `join` is called there is one, and no socket."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

# Neither has a public name. Collectives, unlike the key-value store, time out while a host works.
from jax._src.clusters import ClusterEnv
from jax._src.distributed import global_state

from jfsl.errors import InputError

HEARTBEAT_SECONDS = 20
_rounds = itertools.count()
_joined = False  # A cluster that the caller started is the caller's own.


class _FailedElsewhere(InputError):
    """Another process has stopped, and has said why."""


def join(coordinator: str, processes: int, process: int, collectives: bool) -> None:
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdigit() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator takes HOST:PORT, not '{coordinator}'.")
    if not 0 <= process < processes:
        raise InputError(f"--process_id must be 0 to {processes - 1}, not {process}.")
    _initialise(collectives, coordinator, processes, process)


def detect(collectives: bool) -> None:
    """Joins the other tasks of a Slurm job, or the other hosts of a TPU pod."""
    # JAX would give a Slurm task one GPU, even if it is the only task on its node.
    alone = os.environ.get("SLURM_NTASKS", "") == os.environ.get("SLURM_STEP_NUM_NODES")
    coordinator, processes, process, local = ClusterEnv.auto_detect_unset_distributed_params(
        coordinator_address=os.environ.get("JAX_COORDINATOR_ADDRESS"),
        num_processes=None,
        process_id=None,
        local_device_ids=[] if alone else None,
        cluster_detection_method=None,
        initialization_timeout=300,
    )
    if coordinator is None or processes is None or process is None:
        raise InputError(
            "--distributed found neither a Slurm step (use srun) nor a TPU pod. Elsewhere, give "
            "--coordinator, --num_processes and --process_id."
        )
    _initialise(collectives, coordinator, processes, process, local)


def _initialise(
    collectives: bool, coordinator: str, processes: int, process: int, local: Any = None
) -> None:
    global _joined
    # The first would swallow SIGTERM. The second opens a port that only training needs.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_cpu_collectives_implementation", "gloo" if collectives else None)
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        local,
        cluster_detection_method="deactivate",
        # Left alone, the coordinator would listen on every interface.
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=HEARTBEAT_SECONDS,
    )
    _joined = True
    jax.devices()  # Every process must take part in this, even one that then fails.


def index() -> int:
    return global_state.process_id if _joined else 0


def size() -> int:
    return global_state.num_processes if _joined else 1


def share[Item](items: Sequence[Item]) -> Sequence[Item]:
    """This process's part of work that all of them list alike."""
    return items[index() :: size()]


def gather(value: Any = None) -> list[Any]:
    """Waits for every process to get this far, and returns the JSON value that each gave."""
    replies = _exchange({"value": value})
    for process, reply in enumerate(replies):
        if "error" in reply:
            raise _FailedElsewhere(f"Process {process} stopped: {reply['error']}")
    return [reply["value"] for reply in replies]


def gather_shares[Item](own: Sequence[Item]) -> list[Item]:
    """Puts together again what `share` split."""
    shares = gather(own)
    return [shares[i % size()][i // size()] for i in range(sum(map(len, shares)))]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error in one process stops the others too, with its message."""
    try:
        yield
    except _FailedElsewhere:
        raise
    except Exception as error:
        _exchange({"error": str(error)})
        raise
    gather()


def _exchange(message: dict[str, Any]) -> list[dict[str, Any]]:
    if size() == 1:
        return [message]
    client: Any = global_state.client
    folder = f"jfsl/{next(_rounds)}/"
    client.key_value_set(f"{folder}message/{index()}", json.dumps(message))
    client.key_value_set(f"{folder}arrived/{index()}", "yes")
    # Polling leaves Ctrl-C working. If a process has died, its missing heartbeat ends the others.
    while len(client.key_value_dir_get(f"{folder}arrived/")) < size():
        time.sleep(0.1)
    replies = dict(client.key_value_dir_get(f"{folder}message/"))
    return [json.loads(replies[f"{folder}message/{process}"]) for process in range(size())]
