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

from jfsl import storage
from jfsl.errors import InputError
from jfsl.models import runs
from jfsl.runtime import cluster, devices, host, programs
from jfsl.runtime.hashing import digest
from jfsl.training.batches import Batches
from jfsl.training.claim import Claim
from jfsl.training.course import Course
from jfsl.training.step import State, Stepper
from jfsl.training.validation import Validation

_CHECKPOINTS = "checkpoints"
_LOG_EVERY = 10


def train(course: Course) -> None:
    """Trains from the latest checkpoint, if there is one, and keeps the best model in the run."""
    claim = Claim(course)
    model = course.new_model()
    stepper = Stepper(course, model)
    with _checkpointer(course) as checkpointer:
        saved = {"state": stepper.start(), "best": {"accuracy": -1.0, "step": 0}}
        if resumed := checkpointer.latest is not None:
            saved = _restore(course, checkpointer, saved)
        state: Any = saved["state"]
        best: Any = saved["best"]
        if resumed and int(state.step) >= course.steps:
            runs.load(course.folder)  # This refuses a damaged one.
            return _say(course, f"is trained: {_summary(course, best)}")
        started, unsaved = time.perf_counter(), None
        validation = Validation(course, model, stepper.precision)
        with _logs(course, int(state.step)) as (writer, bar):
            for state in _stretches(course, stepper, saved["state"], writer, bar):  # type: ignore[arg-type]
                step, weights = int(state.step), stepper.weights(state)
                if not all(np.isfinite(np.asarray(each)).all() for each in weights.values()):
                    raise _diverged(course, step)
                accuracy = validation.accuracy(weights)
                writer.add_scalar("validation/accuracy", accuracy, step)
                bar.set_postfix_str(f"validation {accuracy:.1f}%")
                if accuracy > best["accuracy"] or course.method.keeps_last:
                    best, unsaved = {"accuracy": accuracy, "step": step}, weights
                if (images := claim.images(wait=step == course.steps)) is None:
                    continue
                if unsaved is not None and not cluster.index():
                    runs.save(
                        runs.Run(course.folder, course.recipe, best["step"], unsaved.copy, images)
                    )
                unsaved = None
                checkpoint, mark = {"state": state, "best": best}, {"checksum": _checksum(state)}
                checkpointer.save_checkpointables(step, checkpoint, custom_metadata=mark)
    host.keep_freed_memory()
    cluster.gather()
    _say(course, f"trained in {time.perf_counter() - started:.0f} s: {_summary(course, best)}")


def is_finished(course: Course) -> bool:
    """Looks without touching a checkpoint that another job may be writing."""
    saved = storage.listed(storage.as_path(course.folder) / _CHECKPOINTS)
    return any(name.isdigit() and int(name) >= course.steps for name in saved)


def _stretches(
    course: Course, stepper: Stepper, state: State, writer: Any, bar: tqdm
) -> Iterator[State]:
    """Takes the remaining steps, and yields the state whenever it is time to validate."""
    first = int(state.step)
    if not course.steps:
        yield state
        return
    batches = Batches(course)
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
        due = step % course.steps_between_checks == 0 or step == course.steps
        # Reading only older losses leaves the device steps to work on, and bounds their number.
        while len(pending) >= (1 if due else 2 * calls_per_log):
            logged = np.hstack(jax.device_get(pending[:calls_per_log]))
            del pending[:calls_per_log]
            if not math.isfinite(mean := float(logged.mean())):
                raise _diverged(course, step - count * len(pending))
            writer.add_scalar("train/loss", mean, step - count * len(pending))
            bar.update(len(logged))
        if due:
            yield state


def _restore(course: Course, checkpointer: Any, like: dict[str, Any]) -> dict[str, Any]:
    try:
        saved = checkpointer.load_checkpointables(None, like)
        recorded = checkpointer.checkpointables_metadata().custom_metadata or {}
        if recorded and recorded["checksum"] != _checksum(saved["state"]):
            raise ValueError("its checksum does not match")
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise InputError(
            f"The checkpoint in {course.folder}/{_CHECKPOINTS} is damaged: {error!s:.300}"
        ) from error
    return dict(saved)


def _checksum(state: State) -> str:
    return digest(*jax.tree.leaves(jax.device_get(state))).hex()


def _checkpointer(course: Course) -> Any:
    return ocp.training.Checkpointer(
        str((storage.as_path(course.folder) / _CHECKPOINTS).absolute()),
        preservation_policy=ocp.training.preservation_policies.LatestN(1),
        cleanup_tmp_directories=True,
    )


@contextlib.contextmanager
def _logs(course: Course, step: int) -> Iterator[tuple[Any, tqdm]]:
    folder, first = storage.as_path(course.folder) / "tensorboard", not cluster.index()
    with (
        SummaryWriter(
            str(folder), purge_step=step + 1, flush_secs=10, write_to_disk=first
        ) as writer,
        tqdm(
            desc=course.recipe.method,
            initial=step,
            total=course.steps,
            unit="step",
            leave=False,
            disable=not first or None,
        ) as bar,
    ):
        yield writer, bar


def _diverged(course: Course, step: int) -> InputError:
    return InputError(
        f"Training stopped: the loss or a weight turned NaN or infinite by step {step:,}. "
        f"{course.folder} keeps the last good checkpoint, if there was one. Try a lower train.lr."
    )


def _summary(course: Course, best: Any) -> str:
    return f"{best['accuracy']:.1f}% in validation at step {best['step']:,} of {course.steps:,}"


def _say(course: Course, text: str) -> None:
    if not cluster.index():
        print(f"{course.recipe.method} in {course.folder} {text}", flush=True)
