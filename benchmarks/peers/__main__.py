import json
import sys

from cases import Case

import peers.cases
from peers import extraction
from peers.timing import machine


def prepare(folder, names):
    extraction.write_random_weights(folder, names)
    yield machine()


def measure(cases, short):
    return (peers.cases.measure(Case._make(case), short) for case in cases)


for result in {"prepare": prepare, "measure": measure}[sys.argv[1]](*json.loads(sys.argv[2])):
    print("\nRESULT", json.dumps(result), flush=True)
