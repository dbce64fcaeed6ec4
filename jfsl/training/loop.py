"""The training loop: steps, validation, checkpoints and logs."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp
from tensorboardX import SummaryWriter
from tqdm.auto import tqdm

from jfsl import cluster, hardware, runtime, storage
from jfsl.errors import InputError
from jfsl.models import runs
from jfsl.training.batches import Batches
from jfsl.training.course import Course
from jfsl.training.step import State, Stepper
from jfsl.training.validation import Validation

_RECORD, _CHECKPOINTS = "training.json", "checkpoints"
_LOG_EVERY = 10


def train(course: Course) -> None:
    """Trains from the latest checkpoint, if there is one, and keeps the best model in the run."""
    _claim_folder(course)
    model = course.new_model()
    stepper = Stepper(course, model)
    with _checkpointer(course) as checkpointer:
        saved = {"state": stepper.start(), "best": {"accuracy": -1.0, "step": 0}}
        if resumed := checkpointer.latest is not None:
            saved = checkpointer.load_checkpointables(None, saved)
        state: Any = saved["state"]
        best: Any = saved["best"]
        if resumed and int(state.step) >= course.steps:
            return _say(course, f"is trained: {_summary(course, best)}")
        started = time.perf_counter()
        validation = Validation(course, model)
        with _logs(course, int(state.step)) as (writer, bar):
            for state in _stretches(course, stepper, saved["state"], writer, bar):  # type: ignore[arg-type]
                step, weights = int(state.step), stepper.weights(state)
                if not all(np.isfinite(array).all() for array in weights.values()):
                    raise _diverged(course, step)
                accuracy = validation.accuracy(weights)
                writer.add_scalar("validation/accuracy", accuracy, step)
                bar.set_postfix_str(f"validation {accuracy:.1f}%")
                if accuracy > best["accuracy"] or course.method.keeps_last:
                    best = {"accuracy": accuracy, "step": step}
                    if not cluster.index():
                        run = runs.Run(
                            course.folder, course.recipe, step, weights.copy, course.images
                        )
                        runs.save(run)
                checkpointer.save_checkpointables(step, {"state": state, "best": best})
    hardware.keep_freed_memory()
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
    hardware.keep_freed_memory(any_size=hardware.on_cpu())
    program = runtime.compile_program(stepper.lower(state, stepper.to_devices(batches[first])))
    cluster.gather()  # The first collective would not wait long for a process that still compiles.
    losses = []
    for step, batch in enumerate(batches.steps(range(first, course.steps)), first + 1):
        state, loss = program(state, stepper.to_devices(batch))
        losses.append(loss)
        due = step % course.steps_between_checks == 0 or step == course.steps
        if due or step % _LOG_EVERY == 0:
            mean = float(np.mean(jax.device_get(losses)))
            if not math.isfinite(mean):
                raise _diverged(course, step)
            writer.add_scalar("train/loss", mean, step)
            bar.update(len(losses))
            losses.clear()
        if due:
            yield state


def _claim_folder(course: Course) -> None:
    """A folder holds one training. It may go on for longer, but never turn into another."""
    folder = storage.as_path(course.folder)
    record = json.loads(json.dumps(course.identity))
    if (folder / _RECORD).exists():
        earlier = json.loads((folder / _RECORD).read_bytes())
        changed = [name for name in record if earlier.get(name, record[name]) != record[name]]
        # A run that failed before its first checkpoint has nothing to lose.
        if changed and (folder / runs.FILE).exists():
            raise InputError(
                f"{folder} holds a run with other {', '.join(changed)}. Choose another workdir."
            )
    cluster.gather()
    if not cluster.index():
        storage.write_bytes(folder / _RECORD, json.dumps(record, indent=2).encode())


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
