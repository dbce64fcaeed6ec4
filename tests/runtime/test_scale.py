"""Resuming, several devices and processes, buckets, and tables larger than the memory."""

import errno
import os
import random
import shutil
import socket
import tarfile
import time
import tracemalloc
import uuid

import numpy as np
import psutil
import pytest
from conftest import (
    accuracies,
    clusters,
    finish,
    make_folder,
    read_csv,
    start_cluster,
    start_python,
    sweep_arguments,
)

from jfsl.data import examples, images
from jfsl.data.benchmarks import layouts
from jfsl.data.readers import npz
from jfsl.evaluation import runner
from jfsl.runtime import devices
from jfsl.storage.files import copy_file
from jfsl.storage.paths import as_path, cache_dir

FIELDS = {"methods": "library_span,ridge,sur", "extractors": "own:small,own:other"}
# Saves at every chance, and dawdles, so that a kill is likely to fall in the middle of something.
SLOW = """if True:
    import sys, time
    from jfsl import main
    from jfsl.storage import rows
    from jfsl.runtime import devices, cluster
    from jfsl.evaluation import runner
    rows.FLUSH_SECONDS, runner.MAX_CHUNK, cluster.HEARTBEAT_SECONDS = 0, 2, 4
    add = rows.RowStore.add
    rows.RowStore.add = lambda *arguments: (time.sleep(0.03), add(*arguments))
    sys.exit(main.main())
"""


def shards(*folders):
    return sum(1 for folder in folders for _ in folder.rglob("*.keys.npy"))


def wait_for_shards(count, process, *folders):
    while shards(*folders) < count and process.poll() is None:
        time.sleep(0.005)


@pytest.mark.large
def test_a_sweep_killed_at_random_moments_ends_as_an_unbroken_one(
    photos, sweep, tmp_path, computed
):
    fields, chance = {"methods": "ncc,sur", "episodes__count": 60}, random.Random(0)
    folders = tmp_path / "run", cache_dir()
    for more in (4, 15, 20):
        process = start_python("-c", SLOW, *sweep_arguments(photos, folders[0], **fields))
        wait_for_shards(shards(*folders) + more, process, *folders)
        time.sleep(chance.uniform(0, 0.03))
        process.kill()
        finish(process, status=-9)
    resumed = sweep(photos, workdir=folders[0], **fields)
    assert 0 < sum(computed) < 80
    shutil.rmtree(cache_dir())
    assert accuracies(resumed) == accuracies(sweep(photos, **fields))


@pytest.mark.large
@pytest.mark.parametrize("writes", [0, 2, 4, 6])
def test_a_full_disk_gets_a_clear_error_and_spoils_nothing(photos, sweep, monkeypatch, writes):
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        message = sweep(photos, fails=True)
    assert "No space left on device: '/" in message and "Free some space" in message
    assert not list(sweep.workdir.rglob("*.partial"))
    assert accuracies(sweep(photos, workdir=sweep.workdir)) == accuracies(sweep(photos))


@pytest.mark.large
def test_four_devices_and_two_processes_give_one_devices_results(photos, sweep, tmp_path, computed):
    four = start_python(
        *("-m", "jfsl.main", *sweep_arguments(photos, tmp_path / "four", **FIELDS)),
        JAX_NUM_CPU_DEVICES="4",
        JFSL_CACHE=str(tmp_path / "cache"),
    )
    two = start_cluster(sweep_arguments(photos, tmp_path / "two", **FIELDS), tmp_path)
    assert ["embedded 24 " in finish(process) for process in (four, *two)] == [True, True, False]
    expected = accuracies(sweep(photos, **FIELDS))
    computed.clear()
    for name, count in (("four", 4), ("two", 2)):
        assert accuracies(read_csv(tmp_path / name / "results.csv")) == expected
        assert (tmp_path / name / "config.json").read_text().count('"cpu"') == count
        sweep(photos, workdir=tmp_path / name, **FIELDS)
    assert not sum(computed)


@pytest.mark.large
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_says_so_and_one_resumes(photos, sweep, tmp_path, victim):
    arguments = sweep_arguments(photos, tmp_path / "run", episodes__count=400)
    processes = start_cluster(arguments, tmp_path, program=("-c", SLOW))
    wait_for_shards(4, processes[victim], tmp_path / "run/records")
    processes[victim].kill()
    finish(processes[victim], status=-9)
    assert "another task died" in finish(processes[1 - victim], status=None)
    resumed = sweep(photos, workdir=tmp_path / "run", episodes__count=400)
    assert accuracies(resumed) == accuracies(sweep(photos, episodes__count=400))


@pytest.mark.large
@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config.datasets=nowhere", "'nowhere' does not exist"),
        ("--workdir={}/elsewhere", "Process 1 sees another"),
        ("--config.seed=1", "Process 1 has another config"),
    ],
)
def test_processes_that_disagree_all_stop_with_the_cause(photos, tmp_path, flag, cause):
    arguments, extra = sweep_arguments(photos, tmp_path / "run"), ((), [flag.format(tmp_path)])
    for process in start_cluster(arguments, tmp_path, extra=extra):
        output = finish(process, status=1)
        assert cause in output and "Traceback" not in output


def test_without_the_flags_nothing_is_detected(photos, sweep, monkeypatch):
    for name, value in {"JOB_ID": "1", "NTASKS": "2", "PROCID": "1", "LOCALID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr("jax.distributed.initialize", lambda **options: pytest.fail("it joined"))
    assert sweep(photos)


@pytest.mark.parametrize("given", ["flags", "slurm"])
def test_the_coordinator_listens_only_on_its_address(photos, tmp_path, given):
    with socket.create_server(("127.0.0.2", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--coordinator=127.0.0.2:{port}", "--num_processes=2", "--process_id=0"]
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "127.0.0.2", "NTASKS": "2", "PROCID": "0"}
    environment = {f"SLURM_{name}": value for name, value in (slurm | {"LOCALID": "0"}).items()}
    process = start_python(
        *("-m", "jfsl.main", *sweep_arguments(photos, tmp_path / "run")),
        *(flags if given == "flags" else ["--distributed"]),
        JAX_COORDINATOR_PORT=str(port),
        **environment,
    )
    listening = []
    while not listening and process.poll() is None:
        time.sleep(0.05)
        connections = psutil.Process(process.pid).net_connections()
        listening = [c.laddr for c in connections if c.status == psutil.CONN_LISTEN]
    process.kill()
    assert [(ip.removeprefix("::ffff:"), at) for ip, at in listening] == [("127.0.0.2", port)]


@pytest.fixture
def bucket(monkeypatch):
    """An S3 bucket on loopback. Returns its URL, and the environment that leads there."""
    fsspec, s3fs = pytest.importorskip("fsspec"), pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    options |= {"key": "test", "secret": "test"}
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    s3fs.S3FileSystem().mkdir(name := uuid.uuid4().hex)  # The server's buckets outlive it.
    yield f"s3://{name}", {f"FSSPEC_S3_{key.upper()}": value for key, value in options.items()}
    server.stop()


def upload(folder, url):
    for file in folder.rglob("*.*"):
        copy_file(file, as_path(url) / str(file.relative_to(folder)))
    return url


@pytest.mark.slow
def test_hosts_that_share_only_a_bucket(photos, sweep, bucket, tmp_path, embedded, computed):
    url, environment = bucket
    data = upload(photos, f"{url}/photos")
    list(map(finish, start_cluster(sweep_arguments(data, f"{url}/run"), tmp_path, **environment)))
    resumed = sweep(data, workdir=as_path(f"{url}/run"), methods="ncc,sur")
    assert not embedded and computed == [0, 20]
    assert accuracies(resumed) == accuracies(sweep(photos, methods="ncc,sur"))


def test_small_reads_from_a_bucket_fetch_only_their_bytes(bucket, tmp_path, monkeypatch):
    import s3fs

    drawings = np.random.default_rng(0).integers(0, 255, (4000, 784), np.uint8)
    np.save(tmp_path / "cat.npy", drawings)
    with tarfile.open(tmp_path / "n01.tar", "w") as archive:
        for name in ("n01_1.JPEG", "n01_2.JPEG"):
            archive.add(tmp_path / "cat.npy", name)
    folder = as_path(upload(tmp_path, bucket[0]))
    (_, _, drawing), *_ = layouts.quickdraw(folder / "cat.npy")
    (_, _, member), _ = layouts.ilsvrc(folder / "n01.tar")
    fetched, fetch = [], s3fs.S3File._fetch_range
    monkeypatch.setattr(
        s3fs.S3File, "_fetch_range", lambda *a: fetched.append(fetch(*a)) or fetched[-1]
    )
    np.testing.assert_array_equal(examples.load(drawing).ravel(), drawings[0])
    assert examples.load(member) == (tmp_path / "cat.npy").read_bytes()
    assert not images.looks_like_image(folder / "cat.npy")
    assert 0 < sum(map(len, fetched)) - (tmp_path / "cat.npy").stat().st_size < 10_000


@pytest.mark.large
def test_a_sweep_in_a_bucket_survives_the_loss_of_its_disk(photos, sweep, embedded, computed):
    url = f"memory://{uuid.uuid4().hex}"
    data, workdir = upload(photos, f"{url}/photos"), as_path(f"{url}/run")
    expected = sweep(make_folder(photos, ["private"] * 5), episodes__count=100)
    first = sweep(data, workdir=workdir)
    assert (
        sum(len(np.load(file.open("rb"))) for file in workdir.glob("features/*/*.keys.npy")) == 24
    )
    shutil.rmtree(cache_dir())
    embedded.clear(), computed.clear()
    assert sweep(data, workdir=workdir, methods="ncc,sur")[0] == first[0] != expected[0]
    assert not embedded and computed == [0, 20]

    copy_file(photos / "private/0.png", as_path(data) / "ant/0.png")
    assert accuracies(sweep(data, workdir=workdir)) != accuracies(first)


@pytest.mark.large
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_table_larger_than_the_budget_is_never_held(tmp_path, sweep, monkeypatch, save):
    features, labels = clusters(100, 300, widths=(400, 400), signal=0.1)
    save(tmp_path / "big.npz", labels=labels, **{k: v.round() for k, v in features.items()})
    fields = {"episodes__count": 1500, "episodes__queries": 9, "methods": "library_span"}
    expected = accuracies(sweep(tmp_path / "big.npz", **fields))
    monkeypatch.setattr(npz, "_SMALL_BYTES", 10**6)
    monkeypatch.setattr(devices, "memory_budget", lambda: 4 * 10**6)
    monkeypatch.setattr(runner, "MAX_CHUNK", 16)
    tracemalloc.start()
    try:
        assert accuracies(sweep(tmp_path / "big.npz", **fields)) == expected
        assert tracemalloc.get_traced_memory()[1] < 30_000 * 800 * 4 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.large
def test_a_wide_head_runs_tile_by_tile_on_several_devices():
    script = """if True:
        import conftest, jfsl
        from jfsl.learners import head
        data = conftest.clusters(widths=(4200,), signal=0.1)
        def run():
            return jfsl.evaluate(*data, "library", 5, 1, episodes=2).accuracies
        choose, chosen = head._fused_adam, []
        head._fused_adam = lambda *sizes: chosen.append(choose(*sizes)) or chosen[-1]
        tiled = run()
        head._fused_adam = lambda *sizes: None
        jfsl.storage.memo._code = lambda: "another learner"
        print(all(chosen), abs(tiled - run()).max() < 3)
    """
    assert finish(start_python("-c", script, JAX_NUM_CPU_DEVICES="2")).split()[-2:] == ["True"] * 2
