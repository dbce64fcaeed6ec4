"""Reads the kernels of a program that XLA has compiled for a GPU: their bytes and products."""

import json
import math
import re
from typing import NamedTuple

_ARRAY = re.compile(r"\b([a-z]+\d*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"  (?:ROOT )?%(\S+) = (.+?) ([a-z-]+)\((.*?)\)(?:, (.*))?$")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "add-dependency")
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")
_MOVES = ("copy", "transpose", "pad", "slice", "concatenate")


class Instruction(NamedTuple):
    name: str
    arrays: list[tuple[str, tuple[int, ...]]]  # The type and shape of each output.
    opcode: str
    operands: list["Instruction"]
    attributes: str

    @property
    def shape(self):
        return self.arrays[0][1]

    @property
    def bytes(self):
        bits = (int(re.sub(r"\D", "", kind) or 8) * math.prod(shape) for kind, shape in self.arrays)
        return sum(bits) // 8

    def attribute(self, pattern):
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Kernel(NamedTuple):
    name: str
    launches: int  # More than one inside a loop. The figures below are for one.
    library: str
    bytes: int
    products: dict[str, int]  # Operations by the type that they multiply in.
    only_moves: bool  # It copies or rearranges, and computes nothing.


def kernels(text):
    computations = _parse(text)
    return list(_launched(computations, "ENTRY", 1))


def _parse(text):
    computations, own = {}, {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY |%[^ ]+).*\{$", line):
            own = computations[header[1].strip("% ")] = {}
        elif found := _INSTRUCTION.match(line):
            name, shapes, opcode, operands, attributes = found.groups(default="")
            arrays = [
                (kind, tuple(map(int, filter(None, sizes.split(",")))))
                for kind, sizes in _ARRAY.findall(shapes)
            ]
            operands = [own[operand] for operand in re.findall(r"%([^\s,]+)", operands)]
            own[name] = Instruction(name, arrays, opcode, operands, attributes)
    return {name: list(own.values()) for name, own in computations.items()}


def _launched(computations, name, times):
    for each in computations[name]:
        called = each.attribute(r"(?:calls|body|to_apply)=%([^\s,]+)")
        if each.opcode == "while":
            trips = int(each.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
            yield from _launched(computations, called, times * trips)
        elif each.opcode in ("call", "async-start"):
            yield from _launched(computations, called, times)
        elif each.opcode == "fusion":
            yield _fusion(each, computations[called], times)
        elif each.opcode not in (*_FREE, "async-done", "copy-done"):
            library = each.attribute(r'custom_call_target="([^"]+)"')
            moved = each.bytes + sum(operand.bytes for operand in each.operands)
            products = _library_products(each, library)
            yield Kernel(each.name, times, library, moved, products, each.opcode in _MOVES)


def _fusion(fusion, body, times):
    """It reads each input once, or only the part that it slices, and may update in place."""

    def read(array):
        users = [each for each in body if any(operand is array for operand in each.operands)]
        return min(array.bytes, sum(read_by(user, array) for user in users))

    def read_by(user, array):
        if user.opcode == "bitcast":
            return user.bytes if user is body[-1] else read(user)
        if user.operands[0] is array and user.opcode in (*_PARTIAL_READS, "dynamic-update-slice"):
            return user.bytes * (user.opcode in _PARTIAL_READS)
        return array.bytes

    def written(result):
        if result.opcode in ("tuple", "bitcast"):
            return sum(map(written, result.operands))
        return (result.operands[1] if result.opcode == "dynamic-update-slice" else result).bytes

    moved = written(body[-1]) + sum(read(each) for each in body if each.opcode == "parameter")
    products = {}
    for dot in (each for each in body if each.opcode == "dot"):
        axes = json.loads(f"[{dot.attribute('lhs_contracting_dims={(.*?)}')}]")
        for kind, count in _product(dot, _dot_operations(dot, axes)).items():
            products[kind] = products.get(kind, 0) + count
    only_moves = {each.opcode for each in body} <= {*_FREE, *_MOVES}
    return Kernel(fusion.name, times, "", moved, products, only_moves)


def _dot_operations(dot, axes):
    return 2 * math.prod(dot.shape) * math.prod(dot.operands[0].shape[int(axis)] for axis in axes)


def _library_products(call, library):
    if "gemm" in library or "matmul" in library:
        axes = json.loads(call.attribute(r'"lhs_contracting_dimensions":(\[.*?\])'))
        return _product(call, _dot_operations(call, axes))
    if "mosaic_gpu" in library and "squeeze" in call.attributes:
        maps, kernel = call.operands[0].shape, call.operands[3].shape
        return _product(call, 2 * maps[0] * math.prod(kernel))
    if "mosaic_gpu" in library:  # The exact head's kernel makes two products of one size.
        x, slopes = call.operands[:2]
        return _product(call, 4 * math.prod(x.shape) * slopes.shape[1])
    if "fmha" in library:
        query, key = (operand.shape for operand in call.operands[:2])
        return _product(call, 4 * math.prod(query) * key[1])
    if "$conv" not in library:
        return {}
    first, second = (operand.shape for operand in call.operands[:2])
    maps, kernel = call.shape, second
    if "BackwardInput" in library:
        maps = first
    elif "BackwardFilter" in library:
        maps, kernel = second, call.shape
    outputs = kernel[call.attribute(r"dim_labels=\w+?_(\w+)").index("o")]
    return _product(call, 2 * math.prod(maps) * math.prod(kernel) // outputs)


def _product(instruction, operations):
    """A GPU multiplies float32 in TF32 unless the highest precision is asked for."""
    kind = instruction.operands[0].arrays[0][0]
    exact = re.search(r"precision\W+highest", instruction.attributes, re.IGNORECASE)
    return {"tf32" if kind == "f32" and not exact else kind: operations}
