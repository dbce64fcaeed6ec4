"""jfsl import-sur: turns the SUR authors' checkpoints into a bank of runs."""

from jfsl.errors import InputError, some
from jfsl.models import runs
from jfsl.models.porting.sur_checkpoints import read_bank
from jfsl.storage.paths import as_path


def run(weights: str, output: str) -> None:
    members = list(read_bank(as_path(weights), output))
    taken = [
        member.name
        for member in members
        if runs.is_run(member.name) and runs.load(member.name).weights_id != member.weights_id
    ]
    if taken:
        raise InputError(f"{some(taken)} already holds another run. Choose another --output.")
    for member in members:
        runs.save(member)
        print(member.name)
