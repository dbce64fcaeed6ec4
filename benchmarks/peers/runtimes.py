"""PyTorch's networks in the fastest runtimes for a CPU, each at its default precision.

A runner maps a function that gives each image's pixels over some items, as jfsl's extraction does.
"""

import itertools
import os
import queue
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from peers import extraction
from peers.timing import CORES

# Both would report their use to their makers.
os.environ["ORT_DISABLE_TELEMETRY"], sys.modules["openvino_telemetry"] = "1", None
import onnxruntime  # noqa: E402
import openvino  # noqa: E402

# Images in a batch, and batches at once: all cores on one batch, or a core for each.
LAYOUTS = ((4, 1), (1, CORES), (2, CORES))


class Networks(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.members = torch.nn.ModuleList(map(extraction.build, names))
        self.eval().requires_grad_(False)

    def forward(self, pixels):
        x = (pixels.permute(0, 3, 1, 2).float() - 115) / 58
        return [getattr(output := each(x), "pooler_output", output) for each in self.members]


def runners(names, compiles):
    """Yields each runtime's name with a runner, once for each layout."""
    networks = Networks(names)
    with tempfile.TemporaryDirectory() as folder:
        example, file = torch.zeros(2, 224, 224, 3, dtype=torch.uint8), Path(folder, "net.onnx")
        shapes = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(networks, (example,), file, dynamic_shapes=shapes, verbose=False)
        for layout in LAYOUTS:
            yield "OpenVINO", _runner(_openvino(file, *layout), *layout)
            yield "ONNX Runtime", _runner(_onnx_runtime(file, *layout), *layout)
    networks.to(memory_format=torch.channels_last)
    yield "PyTorch", _runner([_pytorch(networks)], *LAYOUTS[0])
    if compiles:
        compiled = torch.compile(networks, dynamic=False, options={"freezing": True})
        yield "torch.compile", _runner([_pytorch(compiled)], *LAYOUTS[0])


def openvino_precision():
    return openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()


def _openvino(file, batch, streams):
    model = openvino.Core().read_model(file)
    model.reshape([batch, 224, 224, 3])
    options = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": streams}
    compiled = openvino.compile_model(model, "CPU", options if streams > 1 else {})
    return [compiled.create_infer_request().infer for _ in range(streams)]


def _onnx_runtime(file, batch, streams):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES // streams
    options.add_free_dimension_override_by_name("batch", batch)
    session = onnxruntime.InferenceSession(file, options)
    return [lambda pixels: session.run(None, {"pixels": pixels})] * streams


def _pytorch(networks):
    return torch.no_grad()(lambda pixels: networks(torch.from_numpy(pixels)))


def _runner(streams, batch, at_once):
    idle = queue.SimpleQueue()
    for stream in streams:
        idle.put(stream)

    def infer(pixels):
        (stream := idle.get())(np.stack(pixels))
        idle.put(stream)

    def run(load, items):
        with ThreadPoolExecutor(CORES) as readers, ThreadPoolExecutor(at_once) as pool:
            list(pool.map(infer, itertools.batched(readers.map(load, items), batch)))

    return run
