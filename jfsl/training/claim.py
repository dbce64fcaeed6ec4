"""A folder holds one training. It may go on for longer, but never turn into another."""

import json
import threading
from concurrent.futures import Future

import numpy as np

from jfsl.errors import InputError
from jfsl.features.extraction import gather_keys
from jfsl.features.identity import Outcome, identify, shorten
from jfsl.models import runs
from jfsl.runtime import cluster, devices
from jfsl.storage.files import write_bytes
from jfsl.storage.paths import as_path, earlier_folder, move_folder
from jfsl.training.plan import Training

_RECORD = "training.json"


class Claim:
    """Hashes a training's images, and then records it in its folder. No saving may come before.

    On an accelerator, a new training takes its first steps while the host is still hashing.
    """

    def __init__(self, training: Training) -> None:
        self._training, self._folder = training, as_path(training.folder)
        self._images: np.ndarray | None = None
        trained_on, validated_on = (
            [example for part in training.parts[name] for example in part.examples]
            for name in ("train", "valid")
        )
        self._sources, self._trained_on = trained_on + validated_on, len(trained_on)
        self._outcomes: Future[list[Outcome]] = Future()
        # Unlike a pool's, this thread does not keep an interrupted program alive.
        threading.Thread(target=self._hash, daemon=True).start()
        if any(cluster.gather(devices.on_cpu() or (self._folder / runs.FILE).exists())):
            self.images(wait=True)

    def images(self, wait: bool) -> np.ndarray | None:
        """The training images' short keys, or None while any process is still hashing."""
        if self._images is None and all(cluster.gather(wait or self._outcomes.done())):
            keys = gather_keys(self._sources, self._outcomes.result())
            self._images = shorten(keys[: self._trained_on])
            self._record(self._images)
        return self._images

    def _hash(self) -> None:
        try:
            self._outcomes.set_result(identify(cluster.share(self._sources)))
        except Exception as error:
            self._outcomes.set_exception(error)

    def _record(self, images: np.ndarray) -> None:
        folder, record = self._folder, json.loads(json.dumps(self._training.identity(images)))
        stale = False
        if (folder / _RECORD).exists():
            earlier = json.loads((folder / _RECORD).read_bytes())
            earlier = {"train.inner_steps": 0, "train.inner_lr": 0} | earlier  # Not in 0.2.0.
            changed = [name for name in record if earlier.get(name, record[name]) != record[name]]
            # A run that failed before its first checkpoint has nothing to lose.
            stale = bool(changed) and (folder / runs.FILE).exists()
            if stale and changed != ["frozen weights"]:
                raise InputError(
                    f"{folder} holds a run with other {', '.join(changed)}. Choose another workdir."
                )
        cluster.gather()
        if not cluster.index():
            if stale:
                self._set_aside()
            write_bytes(folder / _RECORD, json.dumps(record, indent=2).encode())
        cluster.gather()

    def _set_aside(self) -> None:
        """FiLM is of no use once the network under it has been trained further."""
        folder = self._folder
        kept = earlier_folder(folder.parent.parent) / folder.parent.name / folder.name
        move_folder(folder, kept)
        print(f"The network under {folder} has changed. Its earlier FiLM is kept in {kept}")
