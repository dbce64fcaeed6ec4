"""jfsl export: one ONNX file, checked against `predict`."""

from collections.abc import Sequence
from pathlib import Path

from jfsl.classifier import saved
from jfsl.classifier.export import export, is_exported
from jfsl.cli.outputs import check_output
from jfsl.data.sources import image_sources


def run(
    model: Path, output: Path, check: Sequence[Path], extractors: str | None, method: str | None
) -> None:
    check_output(output, "an exported classifier", is_exported)
    photos = image_sources(check) if check else []
    count, agreeing, difference = export(saved.load(model, extractors, method), output, photos)
    kind = (
        f"{len(photos):,} photos and {count - len(photos)} synthetic images"
        if photos
        else f"{count} synthetic images"
    )
    print(
        f"On {kind}, ONNX Runtime gives {agreeing:,} of predict's labels, and its probabilities "
        f"differ by at most {difference:.4f}."
    )
    print(f"Saved {output} ({output.stat().st_size / 1e6:,.0f} MB)")
