"""jfsl label: a page for labelling photos, which learns from each label."""

import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jfsl.classifier.fitting import Choices
from jfsl.classifier.page import server
from jfsl.classifier.page.pile import Pile
from jfsl.classifier.page.session import Session
from jfsl.classifier.page.table import LabelTable
from jfsl.classifier.suggestions import networks_for
from jfsl.cli.outputs import check_output
from jfsl.data.sources import image_sources
from jfsl.errors import InputError, some
from jfsl.storage.formats import CLASSIFIER


def run(
    paths: Sequence[Path],
    labels: Path,
    output: Path | None,
    port: int,
    browser: bool,
    preset: str | None,
    extractors: str | None,
) -> None:
    output = output or labels.with_suffix(".jfsl")
    if output.resolve() == labels.resolve():
        raise InputError("The labels and the classifier each need a file of their own.")
    check_output(labels, "a table", Path.is_file)
    check_output(output, "a classifier", CLASSIFIER.describes)
    files: Any = image_sources(paths)
    if missing := [path for path in set(paths).intersection(files) if not path.exists()]:
        raise InputError(f"There is no {some(missing)}.")
    with server.listen(port) as listener:
        networks, table = networks_for(preset, extractors), LabelTable(labels)
        pile = Pile(files, [e.file for e in table.entries() if e.file and e.label], networks)
        session = Session(pile, table, Choices(preset, extractors), output)
        running, address = server.server_for(session, listener)
        with session.running():
            print(f"Open {address}", flush=True)
            print(f"Each label goes into {labels} at once. Press Ctrl+C to stop.", flush=True)
            if browser:  # A browser in the terminal would not return.
                threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
            running.run()
    print(f"The labels are in {labels}.")
