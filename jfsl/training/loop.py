"""The training loop: steps, validation, checkpoints and logs."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from orbax.checkpoint import v1 as ocp
from tensorboardX import SummaryWriter
from tqdm.auto import tqdm

from jfsl.errors import InputError
from jfsl.models import runs
from jfsl.runtime import cluster, devices, host, programs
from jfsl.runtime.hashing import digest
from jfsl.storage.paths import as_path, listed
from jfsl.training.batches import Batches
from jfsl.training.claim import Claim
from jfsl.training.plan import Training
from jfsl.training.step import State, Stepper
from jfsl.training.validation import Validation

_CHECKPOINTS = "checkpoints"
_LOG_EVERY = 10


def train(training: Training) -> float:
    """Trains from the latest checkpoint, if there is one, and keeps the best model in the run.

    Returns that model's accuracy in validation.
    """
    claim = Claim(training)
    model = training.new_model()
    stepper = Stepper(training, model)
    with _checkpointer(training) as checkpointer:
        saved = {"state": stepper.start(), "best": {"accuracy": -1.0, "step": 0}}
        if resumed := checkpointer.latest is not None:
            saved = _restore(training, checkpointer, saved)
        state: Any = saved["state"]
        best: Any = saved["best"]
        if resumed and int(state.step) >= training.steps:
            runs.load(training.folder)  # This refuses a damaged one.
            _say(training, f"is trained: {_summary(training, best)}")
            return float(best["accuracy"])
        started, unsaved = time.perf_counter(), None
        validation = Validation(training, model, stepper.precision)
        with _logs(training, int(state.step)) as (writer, bar):
            for state in _stretches(training, stepper, saved["state"], writer, bar):  # type: ignore[arg-type]
                step, weights = int(state.step), stepper.weights(state)
                if not all(np.isfinite(np.asarray(each)).all() for each in weights.values()):
                    raise _diverged(training, step)
                host.keep_freed_memory(any_size=devices.on_cpu())  # Frees the steps' scratch space.
                accuracy = validation.accuracy(weights)
                writer.add_scalar("validation/accuracy", accuracy, step)
                bar.set_postfix_str(f"validation {accuracy:.1f}%")
                if accuracy > best["accuracy"] or training.method.keeps_last:
                    best, unsaved = {"accuracy": accuracy, "step": step}, weights
                if (images := claim.images(wait=step == training.steps)) is None:
                    continue
                if unsaved is not None and not cluster.index():
                    runs.save(
                        runs.Run(
                            training.folder, training.recipe, best["step"], unsaved.copy, images
                        )
                    )
                unsaved = None
                checkpoint, mark = {"state": state, "best": best}, {"checksum": _checksum(state)}
                checkpointer.save_checkpointables(step, checkpoint, custom_metadata=mark)
    host.keep_freed_memory()
    cluster.gather()
    _say(training, f"trained in {time.perf_counter() - started:.0f} s: {_summary(training, best)}")
    return float(best["accuracy"])


def is_finished(training: Training) -> bool:
    """Looks without touching a checkpoint that another job may be writing."""
    saved = listed(as_path(training.folder) / _CHECKPOINTS)
    return any(name.isdigit() and int(name) >= training.steps for name in saved)


def _stretches(
    training: Training, stepper: Stepper, state: State, writer: SummaryWriter, bar: tqdm
) -> Iterator[State]:
    """Takes the remaining steps, and yields the state whenever it is time to validate."""
    first = int(state.step)
    if not training.steps:
        yield state
        return
    batches = Batches(training)
    host.keep_freed_memory(any_size=devices.on_cpu())
    count = batches.steps_per_call(first)
    example = stepper.to_devices(batches.take(first, count))
    program = programs.compile_program(stepper.lower(state, example))
    cluster.gather()  # The first collective would not wait long for a process that still compiles.
    pending: list[Array] = []
    calls_per_log = -(-_LOG_EVERY // count)
    for call, batch in enumerate(batches.steps(first, count, stepper.to_devices), 1):
        state, losses = program(state, batch)
        losses.copy_to_host_async()
        pending.append(losses)
        step = first + call * count
        due = step % training.steps_between_checks == 0 or step == training.steps
        # Reading only older losses leaves the device steps to work on, and bounds their number.
        while len(pending) >= (1 if due else 2 * calls_per_log):
            logged = np.hstack(jax.device_get(pending[:calls_per_log]))
            del pending[:calls_per_log]
            if not math.isfinite(mean := float(logged.mean())):
                raise _diverged(training, step - count * len(pending))
            writer.add_scalar("train/loss", mean, step - count * len(pending))
            bar.update(len(logged))
        if due:
            yield state


def _restore(
    training: Training, checkpointer: ocp.training.Checkpointer, like: dict[str, Any]
) -> dict[str, Any]:
    try:
        saved = checkpointer.load_checkpointables(None, like)
        recorded = checkpointer.checkpointables_metadata().custom_metadata or {}
        if recorded and recorded["checksum"] != _checksum(saved["state"]):
            raise ValueError("its checksum does not match")
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise InputError(
            f"The checkpoint in {training.folder}/{_CHECKPOINTS} is damaged: {error!s:.300}"
        ) from error
    return dict(saved)


def _checksum(state: State) -> str:
    return digest(*jax.tree.leaves(jax.device_get(state))).hex()


def _checkpointer(training: Training) -> ocp.training.Checkpointer:
    return ocp.training.Checkpointer(
        str((as_path(training.folder) / _CHECKPOINTS).absolute()),
        preservation_policy=ocp.training.preservation_policies.LatestN(1),
        cleanup_tmp_directories=True,
    )


@contextlib.contextmanager
def _logs(training: Training, step: int) -> Iterator[tuple[SummaryWriter, tqdm]]:
    folder, first = as_path(training.folder) / "tensorboard", not cluster.index()
    with (
        SummaryWriter(
            str(folder), purge_step=step + 1, flush_secs=10, write_to_disk=first
        ) as writer,
        tqdm(
            desc=training.recipe.method,
            initial=step,
            total=training.steps,
            unit="step",
            leave=False,
            disable=not first or None,
        ) as bar,
    ):
        yield writer, bar


def _diverged(training: Training, step: int) -> InputError:
    return InputError(
        f"Training stopped: the loss or a weight turned NaN or infinite by step {step:,}. "
        f"{training.folder} keeps the last good checkpoint, if there was one. Try a lower train.lr."
    )


def _summary(training: Training, best: dict[str, float]) -> str:
    return f"{best['accuracy']:.1f}% in validation at step {best['step']:,} of {training.steps:,}"


def _say(training: Training, text: str) -> None:
    if not cluster.index():
        print(f"{training.recipe.method} in {training.folder} {text}", flush=True)
