"""What the page shows and does, apart from HTTP."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jfsl.classifier import saved
from jfsl.classifier.fitting import Choices, fit_images
from jfsl.classifier.herding import Herd
from jfsl.classifier.model import Model
from jfsl.classifier.page.guessing import Guesser, Labelled
from jfsl.classifier.page.pile import Pile
from jfsl.classifier.page.table import Entry, LabelTable
from jfsl.errors import InputError, some, unknown

PAGE = 18
_HERD, _NEAREST = 2000, 6
_QUIET_SECONDS = 0.4  # A review waits for such a pause, so that it slows no key press.


class _Reviewed(NamedTuple):
    labelled: Labelled
    model: Model | None


class Session:
    def __init__(self, pile: Pile, table: LabelTable, choices: Choices, output: Path) -> None:
        self.pile, self.table, self._choices, self._output = pile, table, choices, output
        self._guesser, self._failures = Guesser(pile), dict[str, str]()
        self._reviewed = _Reviewed(Labelled((), (), ()), None)
        self._stop, self._changed = threading.Event(), threading.Event()
        self._herding, self._saving = threading.Lock(), threading.Lock()
        self._herd: Herd | None = None
        self._members = np.zeros(0, int)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def embed() -> None:
            self._noting("Embedding", lambda: self.pile.embed(self._stop, self._changed.set))

        threads = [threading.Thread(target=work) for work in (embed, self._keep_reviewing)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._stop.set()
            self._changed.set()
            for thread in threads:
                thread.join()

    def state(self, numbers: Sequence[int]) -> dict[str, Any]:
        """The counts and figures, and the labels and guesses of these photos."""
        entries, pile = self._entries(), self.pile
        guesses, reviewed = (
            self._guesser.guesses(labelled := self._labelled(entries)),
            self._reviewed,
        )
        if stale := labelled != reviewed.labelled:
            self._changed.set()
        counts, guessed = collections.Counter(e.label for e in entries.values()), {}
        if guesses:
            best = guesses.chances.argmax(1)[self._open(labelled)[: len(guesses.chances)]]
            guessed = dict(
                zip(
                    guesses.classes,
                    np.bincount(best, minlength=len(guesses.classes)).tolist(),
                    strict=True,
                )
            )

        def photo(number: int) -> dict[str, Any]:
            own = {
                "number": number,
                "name": pile.files[number].name,
                "path": str(pile.files[number]),
            }
            own["label"] = entries[number].label if number in entries else ""
            if guesses and number < len(guesses.chances):
                chances = guesses.chances[number]
                own |= {"guess": guesses.classes[chances.argmax()], "chance": float(chances.max())}
            return own | suspects.get(number, {})

        suspects, held_out = self._suspects(entries), reviewed.model and reviewed.model.held_out
        return {
            "total": len(pile.files),
            "ready": pile.ready,
            "classes": [
                {"name": name, "labelled": n, "guessed": guessed.get(name, 0)}
                for name, n in counts.items()
            ],
            "heldOut": held_out and held_out._asdict(),
            "reviewing": stale,
            "canUndo": self.table.can_undo,
            "problems": self._problems(),
            "photos": [photo(number) for number in self._checked(numbers)],
        }

    def view(self, name: str, start: int, label: str = "") -> dict[str, Any]:
        """One page of a view's photos."""
        labelled = self._labelled(entries := self._entries())
        views: dict[str, Callable[[], Any]] = {
            "suggested": lambda: self._suggested(labelled),
            "unsure": lambda: self._by_sureness(labelled),
            "unfamiliar": lambda: self._unfamiliar(labelled),
            "suspect": lambda: self._suspects(entries),
            "class": lambda: itertools.chain(
                (number for number, own in zip(*labelled[:2], strict=True) if own == label),
                self._by_sureness(labelled, label)[::-1],
            ),
        }
        if name not in views:
            raise unknown("view", name, views)
        found = list(map(int, itertools.islice(views[name](), start, start + PAGE + 1)))
        return {"numbers": found[:PAGE], "more": len(found) > PAGE}

    def nearest(self, number: int) -> list[dict[str, Any]]:
        (number,), labelled = self._checked([number]), self._labelled(self._entries())
        rows, model = self.pile.rows[list(labelled.numbers)], self._reviewed.model
        shares = model.shares if model else np.ones(len(self.pile.widths))
        distances = (rows - self.pile.rows[number]) ** 2 @ np.repeat(
            shares, list(self.pile.widths.values())
        )
        near = (i for i in distances.argsort() if labelled.numbers[i] != number)
        return [
            {"number": labelled.numbers[i], "label": labelled.labels[i]}
            for i in itertools.islice(near, _NEAREST)
        ]

    def file(self, number: int) -> Path:
        return self.pile.files[self._checked([number])[0]]

    def label(self, labels: Sequence[tuple[int, str]]) -> None:
        self.table.label({self.file(number): label for number, label in labels})

    def undo(self) -> list[int]:
        numbers = (self.pile.numbers.get(file) for file in self.table.undo())
        return [number for number in numbers if number is not None and self.pile.usable[number]][
            :PAGE
        ]

    def save(self) -> str:
        """Fits as `jfsl fit` does, with the preset's own method."""
        with self._saving:
            entries = self._entries()
            files, labels = (
                [self.pile.files[n] for n in entries],
                [e.label for e in entries.values()],
            )
            if len(set(labels)) < 2:
                raise InputError("Label photos of two classes first.")
            model = fit_images(
                files, labels, self._choices, [e.group or None for e in entries.values()]
            )
            saved.save(model, self._output)
        return f"Saved {self._output}, from {len(files):,} photos of {len(model.classes)} classes."

    def _checked(self, numbers: Sequence[int]) -> Sequence[int]:
        if not all(0 <= n < len(self.pile.files) and self.pile.usable[n] for n in numbers):
            raise InputError("There is no such photo. Reload the page.")
        return numbers

    def _entries(self) -> dict[int, Entry]:
        numbers = self.pile.numbers
        return {numbers[e.file]: e for e in self.table.entries() if e.label and e.file in numbers}

    def _labelled(self, entries: dict[int, Entry]) -> Labelled:
        rows = [(n, e.label, e.group or None) for n, e in entries.items() if self.pile.usable[n]]
        return Labelled._make(zip(*rows, strict=True) if rows else [()] * 3)

    def _open(self, labelled: Labelled) -> np.ndarray:
        """Marks the photos that are ready and have no label."""
        marks = self.pile.usable.copy()
        marks[list(labelled.numbers)] = False
        return marks

    def _problems(self) -> list[str]:
        late = [
            e.cell
            for e in self.table.entries()
            if e.label and e.file and e.file not in self.pile.numbers
        ]
        found = [*self._failures.values(), *self.table.problems()]
        if unreadable := self.pile.unreadable:
            found.append(f"Cannot read {len(unreadable):,} file(s): {some(unreadable)}")
        return found + [
            f"These new rows count once jfsl label is started again: {some(late)}"
        ] * bool(late)

    def _suggested(self, labelled: Labelled) -> Iterator[int]:
        """Among a sample, which is drawn again once it is too small or much of it is labelled."""
        with self._herding:
            marks = self._open(labelled)
            candidates = np.flatnonzero(marks)[:_HERD]
            if marks[self._members].sum() < 0.7 * len(candidates):
                self._herd = Herd(self.pile.rows[candidates], self.pile.widths, self.pile.trusted)
                self._members = candidates
            herd, members = self._herd, self._members
        picked = []
        for pick in herd.picks(self.pile.rows[list(labelled.numbers)]) if herd else ():
            picked.append(members[pick])
            yield members[pick]
        marks[picked] = False
        yield from np.flatnonzero(marks).tolist()  # The near-duplicates come last.

    def _by_sureness(self, labelled: Labelled, label: str = "") -> np.ndarray:
        """The photos without a label, or those guessed to have this one, the least sure first."""
        if not (guesses := self._guesser.guesses(labelled)):
            return np.zeros(0, int)
        marks = self._open(labelled)[: len(guesses.chances)]
        if label:
            marks &= np.array([own == label for own in guesses.classes])[guesses.chances.argmax(1)]
        numbers = np.flatnonzero(marks)
        return numbers[guesses.chances[numbers].max(1).argsort(kind="stable")]

    def _unfamiliar(self, labelled: Labelled) -> np.ndarray:
        if not (model := self._reviewed.model):
            return np.zeros(0, int)
        marks = self._guesser.unfamiliar(model)
        return np.flatnonzero(marks & self._open(labelled)[: len(marks)])

    def _suspects(self, entries: dict[int, Entry]) -> dict[int, dict[str, str]]:
        """The surest first, with what each looks like. A label that has changed is cleared."""
        labelled, model = self._reviewed
        if not (model and model.review):
            return {}
        rows, guesses = (
            own[model.review.suspects] for own in (model.review.rows, model.review.guesses)
        )
        return {
            number: {"looksLike": str(model.classes[guess])}
            for row, guess in zip(rows, guesses, strict=True)
            if (number := labelled.numbers[row]) in entries
            and entries[number].label == labelled.labels[row]
        }

    def _keep_reviewing(self) -> None:
        while self._changed.wait() and not self._stop.is_set():
            self._changed.clear()
            self._noting("The review", self._review)

    def _review(self) -> None:
        entries = self._entries()
        examples, ways = len(entries), len({entry.label for entry in entries.values()})
        self._guesser.compile_for(examples, ways)
        labelled = self._labelled(entries)
        if labelled != self._reviewed.labelled:
            if self._stop.wait(_QUIET_SECONDS) or self._labelled(self._entries()) != labelled:
                return self._changed.set()
            model = self._guesser.reviewed(labelled) if len(set(labelled.labels)) > 1 else None
            self._reviewed = _Reviewed(labelled, model)
        self._guesser.compile_for(examples + 2 * PAGE, ways + 2)

    def _noting(self, what: str, work: Callable[[], None]) -> None:
        """A thread's failure goes onto the page, where labelling can carry on."""
        try:
            work()
            self._failures.pop(what, None)
        except Exception as error:
            self._failures[what] = f"{what} failed: {error}"
