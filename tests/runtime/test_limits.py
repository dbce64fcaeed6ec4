"""Hosts and devices that are short of memory, or of locks."""

import sqlite3
import types

import jax
import numpy as np
import own
import pytest
from conftest import clusters

import jfsl
from jfsl.evaluation import runner
from jfsl.features import identity
from jfsl.features.program import Program
from jfsl.runtime import devices, host, programs
from jfsl.storage.files import write_bytes
from jfsl.storage.paths import cache_dir


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("5:cpu:/other\n4:hugetlb,memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_both_versions_of_control_groups_are_seen(tmp_path, membership, file):
    write_bytes(tmp_path / "proc/self/cgroup", membership.encode())
    write_bytes(tmp_path / "sys/fs/cgroup/job/step/memory.max", b"max\n")
    write_bytes(tmp_path / "sys/fs/cgroup" / file, b"1234\n")
    assert host.control_group_limits(tmp_path) == [1234]


def test_an_allocator_without_statistics_still_gives_a_budget(monkeypatch):
    device = types.SimpleNamespace(memory_stats=lambda: None)
    with devices.targeting(platform="gpu"):
        monkeypatch.setattr(jax, "local_devices", lambda: [device])
        assert devices.memory_budget() > 2**30


def test_extraction_retreats_when_memory_runs_out(photos, monkeypatch, tmp_path):
    expected, call, sizes = jfsl.extract(photos, own.small), Program.__call__, []

    def cramped(self, pixels):
        sizes.append(len(pixels))
        if len(pixels) > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return call(self, pixels)

    monkeypatch.setattr(Program, "__call__", cramped)
    monkeypatch.setenv("JFSL_CACHE", str(tmp_path / "empty"))
    np.testing.assert_allclose(
        jfsl.extract(photos, own.small)["small"], expected["small"], 1e-4, 1e-5
    )
    assert sizes[0] > sizes[-1] == 4


def test_chunks_shrink_to_what_the_compiler_says_will_fit(monkeypatch):
    """This learner's state is small, and only the compiler sees its scratch space."""

    def score(params, state, queries):
        return (
            own.score(params, state, queries)
            + 0 * jax.numpy.outer(queries, queries[:9]).sort().sum()
        )

    wasteful = jfsl.Learner(own.nearest_mean.fit, score)
    data, needed, check = clusters(widths=(8,)), [], programs.check_fits
    expected = jfsl.evaluate(*data, own.nearest_mean, episodes=16).accuracies
    monkeypatch.setattr(devices, "memory_budget", lambda: 2 * 10**6)
    monkeypatch.setattr(runner.Runner, "layout", lambda *arguments: (16, 1))

    def spy(program, room):
        needed.append(programs.memory_needed(program))
        check(program, room)

    monkeypatch.setattr(programs, "check_fits", spy)
    np.testing.assert_array_equal(jfsl.evaluate(*data, wasteful, episodes=16).accuracies, expected)
    assert max(needed) > 2 * 10**6 >= needed[-1]


def test_each_host_remembers_files_apart_and_can_do_without(photos, monkeypatch):
    files = sorted(photos.rglob("*.png"))
    expected = identity.identify(files)
    monkeypatch.setattr("platform.node", lambda: "another")
    assert identity.identify(files) == expected
    assert len(list(cache_dir().rglob("*.sqlite"))) == 2
    (cache_dir() / "files/another.sqlite").write_bytes(b"damaged" * 100)
    assert identity.identify(files) == expected

    def without_locks(*arguments, **options):
        return connect(cache_dir(), **options)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", without_locks)
    assert identity.identify(files) == expected
