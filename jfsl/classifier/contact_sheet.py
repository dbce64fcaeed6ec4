"""An HTML page of photos by predicted class, with the least sure first."""

import collections
import contextlib
import functools
import html
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm.auto import tqdm

from jfsl.classifier.labelling import Prediction
from jfsl.data import images
from jfsl.data.readers.folders import THUMBNAILS_MARK
from jfsl.errors import InputError
from jfsl.runtime import host
from jfsl.storage.files import atomic_write
from jfsl.storage.paths import as_path

_SIDE = 160
# A browser neither lays out nor fetches what is folded away, so any number of photos opens.
_PER_FOLD, _OPEN_AT_MOST = 100, 2000
OPENING = "<!doctype html><!-- jfsl contact sheet -->"
_HEAD = f"""{OPENING}
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Predictions</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }}
body {{ margin: 24px }}
summary {{ cursor: pointer; margin: 10px 0 }}
body > details > summary {{ font-size: 1.2em; font-weight: 600 }}
details details {{ margin-left: 16px }}
small {{ opacity: .7; font-weight: 400 }}
figure {{ display: inline-block; vertical-align: top; width: {_SIDE}px; margin: 0 10px 10px 0 }}
img {{ width: {_SIDE}px; height: {_SIDE}px; object-fit: contain; background: #8882 }}
figcaption {{ font-size: 13px; white-space: nowrap; overflow: hidden; text-overflow: ellipsis }}
.unfamiliar img {{ outline: 3px solid #e67700 }}
</style>
<h1>Predictions</h1>
"""


def thumbnails_folder(page: Path) -> Path:
    """Thumbnails go into a folder beside the page, since browsers cannot show every format."""
    folder = page.with_name(f"{page.stem}_files")
    if folder.exists() and not (folder / THUMBNAILS_MARK).exists() and any(folder.iterdir()):
        raise InputError(
            f"{folder} exists and holds other files. Choose another name for the page."
        )
    return folder


def write_contact_sheet(path: Path, predictions: Sequence[Prediction], remark: str = "") -> None:
    folder = thumbnails_folder(path)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / THUMBNAILS_MARK).touch()
    photos = [prediction for prediction in predictions if not prediction.error]
    distinct = {photo.key: photo for photo in photos}.values()
    made = host.in_threads(functools.partial(_thumbnail, folder), distinct, host.cores())
    collections.deque(tqdm(made, "Thumbnails", len(distinct), delay=1, leave=False), maxlen=0)
    with atomic_write(path, "w", encoding="utf-8", errors="replace") as file:
        file.write(f"{_HEAD}<p>{len(photos):,} photos, the least sure first. Orange marks those ")
        file.write(f"that are like none of the examples. {html.escape(remark)}</p>\n")
        file.writelines(_failures([prediction for prediction in predictions if prediction.error]))
        file.writelines(_classes(photos, urllib.parse.quote(folder.name, errors="surrogateescape")))


def _thumbnail(folder: Path, photo: Prediction) -> None:
    target = folder / f"{photo.key.hex()}.jpg"
    if not target.exists():
        # A photo that has changed since it was labelled keeps its caption.
        with contextlib.suppress(images.UnreadableImage, FileNotFoundError):
            image = images.decode(as_path(photo.path).read_bytes(), _SIDE)
            image.thumbnail((_SIDE, _SIDE))
            with atomic_write(target, durable=False) as file:
                image.save(file, "JPEG", quality=80)


def _failures(failed: Sequence[Prediction]) -> Iterator[str]:
    if failed:
        yield f"<details><summary>Unreadable <small>{len(failed):,}</small></summary><ul>\n"
        yield from (f"<li>{html.escape(f'{p.path}: {p.error}')}</li>\n" for p in failed)
        yield "</ul></details>\n"


def _classes(photos: Sequence[Prediction], folder: str) -> Iterator[str]:
    by_label = collections.defaultdict(list)
    for photo in sorted(photos, key=lambda photo: photo.best[0][1]):
        by_label[photo.best[0][0]].append(photo)
    shown = 0
    for label, own in sorted(by_label.items()):
        shown += min(len(own), _PER_FOLD)
        yield f"<details{' open' if shown <= _OPEN_AT_MOST else ''}><summary>{html.escape(label)} "
        yield f"<small>{len(own):,}</small></summary>\n"
        for start in range(0, len(own), _PER_FOLD):
            fold = own[start : start + _PER_FOLD]
            figures = "".join(_figure(photo, folder) for photo in fold)
            title = f"{start + 1:,} to {start + len(fold):,}, from {fold[0].best[0][1]:.0%}"
            yield f"<details><summary>{title}</summary>{figures}</details>" if start else figures
        yield "</details>\n"


def _figure(photo: Prediction, folder: str) -> str:
    mark = ' class="unfamiliar"' if photo.unfamiliar else ""
    return (
        f'<figure{mark} title="{html.escape(photo.path)}">'
        f'<img loading="lazy" alt="" src="{folder}/{photo.key.hex()}.jpg"><figcaption>'
        f"{photo.best[0][1]:.0%} {html.escape(Path(photo.path).name)}</figcaption></figure>\n"
    )
