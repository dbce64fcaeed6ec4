"""The launch scripts, against stand-ins for their platforms' commands."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from conftest import TESTS, accuracies, child_environment, read_csv, sweep_arguments

LAUNCH = TESTS.parent / "launch"
AWKWARD = "--config.datasets=it's $(a) b"


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a command on the PATH that logs its name and arguments to `calls`."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def install(name, body=""):
        (tmp_path / name).write_text(f'#!/usr/bin/env bash\necho "{name} $*" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)

    return install


def launch(script, *arguments, **environment):
    command, environment = [LAUNCH / script, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


def test_shellcheck_passes():
    shellcheck = shutil.which("shellcheck") or pytest.skip("shellcheck is not installed")
    subprocess.run([shellcheck, *LAUNCH.iterdir()], check=True)


def test_a_banks_jobs_each_get_one_gpu_and_a_failure_shows(stand_in, tmp_path):
    stand_in("python3", 'echo "gpu $CUDA_VISIBLE_DEVICES ${*: -1}" >> calls; [[ $* != *job=1 ]]')
    assert launch("bank.sh", 2, "--config=c", CUDA_VISIBLE_DEVICES="4,7").returncode == 1
    calls = set((tmp_path / "calls").read_text().splitlines())
    assert calls >= {"gpu 4 --config.bank.job=0", "gpu 7 --config.bank.job=1"}
    assert "names 1" in launch("bank.sh", 2, "--config=c", CUDA_VISIBLE_DEVICES="4").stderr


def test_dry_runs_print_commands_that_keep_their_arguments(stand_in, tmp_path):
    for name in ("srun", "gcloud"):
        stand_in(name)
    local = launch("local.sh", "--dry-run", 3, AWKWARD).stdout.splitlines()
    assert [shlex.split(line)[-1] for line in local] == [f"--process_id={i}" for i in range(3)]
    assert AWKWARD in shlex.split(launch("slurm.sh", "--dry-run", AWKWARD).stdout)
    tpu = launch("tpu.sh", "--dry-run", "--workdir=memory://run", AWKWARD, ZONE="zone").stdout
    *_, ssh, delete = map(shlex.split, tpu.splitlines())
    assert AWKWARD in shlex.split(ssh[-1]) and "delete" in delete
    assert not (tmp_path / "calls").exists()


@pytest.mark.large
def test_local_processes_give_one_processs_results(photos, sweep, tmp_path):
    arguments = sweep_arguments(photos, tmp_path / "run")
    done = launch("local.sh", 2, *arguments, **child_environment(), PYTHON=sys.executable)
    assert done.returncode == 0, done.stderr
    assert accuracies(read_csv(tmp_path / "run/results.csv")) == accuracies(sweep(photos))


def test_slurm_requeues_when_time_runs_out_and_not_on_an_error(stand_in, tmp_path):
    stand_in("scontrol")
    stand_in("srun", "exit 3")
    assert launch("slurm.sh", "--config=x", SLURM_JOB_ID="7").returncode == 3
    assert "scontrol" not in (tmp_path / "calls").read_text()
    stand_in("srun", "touch started; sleep 3")
    job = subprocess.Popen([LAUNCH / "slurm.sh"], env=os.environ | {"SLURM_JOB_ID": "7"})
    while not (tmp_path / "started").exists() and job.poll() is None:
        time.sleep(0.02)
    job.send_signal(signal.SIGUSR1)
    job.wait(30)
    assert "scontrol requeue 7" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize(
    ("after", "status", "attempts"),
    [("echo SUSPENDED >", 0, 2), ("echo ACTIVE >", 1, 1), ("rm", 1, 1)],
)
def test_tpus_are_recreated_only_after_preemption(stand_in, tmp_path, after, status, attempts):
    """Without the file `state`, every `describe` fails."""
    for name in ("python3", "ssh-keygen", "ssh-agent"):
        stand_in(name)
    stand_in("ssh-add", "[ $1 != -T ] && touch loaded")
    stand_in(
        "gcloud",
        f"""case $4 in
            create) echo ACTIVE > state ;;
            describe) cat state ;;
            scp) [ -e loaded ] ;;
            ssh) [ -e failed ] || {{ touch failed; {after} state; exit 255; }} ;;
        esac""",
    )
    done = launch(
        "tpu.sh", "--workdir=memory://run", ZONE="zone", POLL_SECONDS="0", HOME=str(tmp_path)
    )
    lines = (tmp_path / "calls").read_text().splitlines()
    calls = [line.split()[4] for line in lines if line.startswith("gcloud")]
    assert done.returncode == status and lines[-1] == "ssh-agent -k"
    assert calls.count("create") == calls.count("delete") == attempts and calls[-1] == "delete"


def test_a_dropped_connection_neither_ends_nor_repeats_a_workers_sweep(stand_in, tmp_path):
    stand_in("pip")
    stand_in("python3", "touch started; until [ -e go ]; do sleep 0.02; done; echo ended; exit 3")
    first = subprocess.Popen([LAUNCH / "tpu_worker.sh", AWKWARD], start_new_session=True)
    while not (tmp_path / "started").exists() and first.poll() is None:
        time.sleep(0.02)
    os.killpg(first.pid, signal.SIGHUP)
    (tmp_path / "go").touch()
    again = launch("tpu_worker.sh", AWKWARD)
    first.wait(30)
    assert again.returncode == 3 and "ended" in again.stdout
    assert (tmp_path / "calls").read_text().count(AWKWARD) == 1
