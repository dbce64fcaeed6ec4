import json
import sys

from cases import Case

from peers import episodes, extraction, training
from peers.timing import machine


def prepare(folder, names):
    extraction.write_random_weights(folder, names)
    yield machine()


def measure(cases, short):
    modules = {"episodes": episodes, "extract": extraction, "train": training}
    for case in map(Case._make, cases):
        yield modules[case.kind].measure(case, short) if case.peer else {}


for result in {"prepare": prepare, "measure": measure}[sys.argv[1]](*json.loads(sys.argv[2])):
    print("\nRESULT", json.dumps(result), flush=True)
