"""The testbed, as tests drive it. docs/developers/testbed.md describes the cluster."""

import io
import os
import shlex
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TypeVar

TESTBED = Path(__file__).resolve().parents[2] / "docker" / "testbed"
COMPUTE_NODES = ("c1", "c2")
NODES = ("database", "controller", "login", *COMPUTE_NODES)
USER = "user1"
OUTPUTS = "/home/.outputs"
UNFINISHED = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUED", "RESIZING"}

# Stretches every time-out, for an engine under emulation.
SLOWNESS = float(os.environ.get("TESTBED_SLOWNESS", "1"))

RELEASE = tuple(map(int, os.environ.get("SLURM", "22.05").split(".")))

Job = int | str
Result = subprocess.CompletedProcess[str]
T = TypeVar("T")


def until(condition: Callable[[], T], what: str, timeout: float = 60) -> T:
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout * SLOWNESS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.2 * SLOWNESS)
    return value


def _call(argv: Sequence[str], input: str, check: bool, timeout: float) -> Result:
    result = subprocess.run(
        argv,
        input=input,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout * SLOWNESS,
    )
    if check and result.returncode != 0:
        raise AssertionError(
            f"{shlex.join(argv)} exited with {result.returncode}\n{result.stdout}{result.stderr}"
        )
    return result


class Cluster:
    until = staticmethod(until)

    def container(self, node: str) -> str:
        return f"{os.environ.get('TESTBED') or 'pymon-testbed'}-{node}"

    def testbed(self, *args: str, input: str = "", check: bool = True) -> Result:
        """Run `docker/testbed`. The limit leaves room for a first build."""
        return _call([str(TESTBED), *args], input, check, timeout=1200)

    # Commands and files

    def run(
        self,
        command: str | Sequence[str],
        *,
        node: str = "login",
        user: str = USER,
        input: str = "",
        check: bool = True,
        timeout: float = 120,
    ) -> Result:
        """Run a line of bash, or a list of words as they are, in the user's home."""
        words = ["bash", "-c", command] if isinstance(command, str) else command
        return _call([*self._exec(node, user), *words], input, check, timeout)

    def _exec(self, node: str, user: str) -> list[str]:
        home = "/root" if user == "root" else f"/home/{user}"
        options = [f"--user={user}", f"--workdir={home}", "--interactive"]
        identity = ["env", f"USER={user}", f"LOGNAME={user}"]
        return ["docker", "exec", *options, self.container(node), *identity]

    def write(self, path: str, text: str, *, node: str = "login", user: str = USER) -> None:
        self.run(["sh", "-c", 'cat >"$0"', path], node=node, user=user, input=text)

    def python_version(self) -> str:
        """The nodes' own Python, such as "3.11"."""
        ask = "import sysconfig; print(sysconfig.get_python_version())"
        return self.run(["python3", "-c", ask]).stdout.strip()

    def copy_out(self, folder: str, destination: Path, *, node: str = "login") -> Path:
        """Copy a folder, by its absolute path, into a folder on the host. Returns the copy."""
        source = PurePosixPath(folder)
        tar = ["tar", "-c", "-C", str(source.parent), f"./{source.name}"]
        packed = subprocess.run([*self._exec(node, "root"), *tar], input=b"", capture_output=True)
        # 1 means that a file grew while it was read, as a running job's journal does.
        assert packed.returncode in (0, 1) and packed.stdout, packed.stderr.decode()
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
            # Python has filters from 3.11.4 on, and warns without one from 3.12 on.
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(destination)
        return destination / source.name

    # Jobs

    def submit(self, script: str, *sbatch_args: str, user: str = USER) -> int:
        """Submit a batch script, bash unless it has a #! line, and return at once with its id."""
        if not script.startswith("#!"):
            script = f"#!/bin/bash\n{script}"
        sbatch = ["sbatch", "--parsable", f"--output={OUTPUTS}/%j", "--open-mode=append"]
        return int(self.run([*sbatch, *sbatch_args], user=user, input=f"{script}\n").stdout)

    def queue(self) -> dict[str, str]:
        """The state of each job in the queue, by its id as shown: `7`, `8_1`, `9+0`."""
        listing = self.run(["squeue", "--noheader", "--array", "--format=%i %T"]).stdout
        return dict(line.split() for line in listing.splitlines())

    def _queued_states(self, jobs: Sequence[Job]) -> list[str]:
        """An array's or a heterogeneous job's id stands for all of its parts."""
        wanted = {str(job) for job in jobs}
        return [
            state
            for shown, state in self.queue().items()
            if {shown, shown.replace("+", "_").partition("_")[0]} & wanted
        ]

    def wait(self, *jobs: Job, timeout: float = 120) -> None:
        """Wait until the jobs have left the queue, which is after their epilogs."""
        with self._explaining_timeouts():
            until(lambda: not self._queued_states(jobs), f"jobs {jobs} to end", timeout)

    def wait_running(self, *jobs: Job, timeout: float = 60) -> None:
        def running() -> bool:
            return all(set(self._queued_states([job])) == {"RUNNING"} for job in jobs)

        with self._explaining_timeouts():
            until(running, f"jobs {jobs} to run", timeout)

    @contextmanager
    def _explaining_timeouts(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            error.add_note(self.run("squeue; sinfo --list-reasons", check=False).stdout)
            raise

    def output(self, job: Job) -> str:
        """A submitted job's stdout and stderr so far, over all attempts. Takes a raw id."""
        path = f"{OUTPUTS}/{job}"
        return self.run(["sh", "-c", '[ ! -e "$0" ] || cat "$0"', path], user="root").stdout

    def wait_for_output(self, job: Job, text: str, timeout: float = 60) -> None:
        with self._explaining_timeouts():
            until(lambda: text in self.output(job), f"job {job} to print {text!r}", timeout)

    def sacct(self, job: Job, *fields: str) -> list[dict[str, str]]:
        """The job's rows in accounting, without steps: one for each attempt or array task."""
        options = ["--noheader", "--parsable2", "--allocations", "--duplicates"]
        command = ["sacct", *options, f"--jobs={job}", f"--format={','.join(fields)}"]
        lines = self.run(command, user="root").stdout.splitlines()
        return [dict(zip(fields, line.split("|"), strict=True)) for line in lines]

    def state(self, job: Job) -> str:
        """How the job ended, such as `CANCELLED`. Waits for accounting, which lags the queue."""

        def final_state() -> str | None:
            states = [row["State"].split()[0] for row in self.sacct(job, "State")]
            return states[-1] if states and states[-1] not in UNFINISHED else None

        self.wait(job)
        return until(final_state, f"job {job}'s end to reach accounting")

    def cancel_all(self) -> None:
        if jobs := self.queue():
            self.run(["scancel", *jobs], user="root", check=False)
            self.wait(*jobs)

    # Nodes and settings

    @contextmanager
    def configured(
        self,
        *,
        slurm: Mapping[str, str] | None = None,
        cgroup: Mapping[str, str] | None = None,
        gres: str | None = None,
        plugstack: str | None = None,
        config: str | None = None,
    ) -> Iterator[None]:
        """Be another site for a while. Jobs that are left at the end are cancelled.

        `slurm` and `cgroup` replace keys, and "" removes one. The others are whole files.
        """
        texts = {"gres": gres, "plugstack": plugstack, "config": config}
        options = [f"--{name}={text}" for name, text in texts.items() if text is not None]
        for name, settings in (("slurm", slurm), ("cgroup", cgroup)):
            options += [f"--{name}={key}={value}" for key, value in (settings or {}).items()]
        self.wait(*self.queue())
        try:
            self.testbed("configure", *options)
            yield
            self.cancel_all()
        except BaseException:
            # The controller may be what failed, so ask it nothing until it is put right.
            self.testbed("configure")
            self.cancel_all()
            raise
        self.testbed("configure")

    @contextmanager
    def gpus(self, node: str, *gpu_sim_options: str) -> Iterator[None]:
        """Give a node other GPUs for a while, as in `gpus("c1", "--model", "a100")`."""
        try:
            self.testbed("gpus", node, *gpu_sim_options)
            yield
        finally:
            self.testbed("gpus", node)

    @contextmanager
    def node_killed(self, node: str) -> Iterator[None]:
        """Cut a node's power on entry, and restore it on exit."""
        try:
            self.testbed("kill-node", node)
            yield
        finally:
            self.testbed("start-node", node)

    def in_guest(self, command: str) -> None:
        """Run a line of sh as root of the QEMU guest that holds the cluster."""
        assert os.environ.get("TESTBED_IN_GUEST"), "this would change the host itself"
        image = self.testbed("image").stdout.strip()
        enter = ["--privileged", "--pid=host", "--network=none", "--entrypoint=nsenter", image]
        words = ["docker", "run", "--rm", *enter, "-t1", "-m", "-n", "sh", "-c", command]
        subprocess.run(words, check=True, timeout=60 * SLOWNESS)

    def restart_slurmd(self, node: str) -> None:
        self.testbed("restart-slurmd", node)

    def slurmd_log(self, node: str) -> str:
        return self.run(["cat", "/var/log/slurm/slurmd.log"], node=node, user="root").stdout

    def take_crashes(self) -> list[str]:
        """Each slurmstepd that has crashed since the last call."""
        take = "if [ -e /home/.crashes ]; then cat /home/.crashes; rm /home/.crashes; fi"
        return self.run(take, user="root").stdout.splitlines()

    def drained(self) -> list[str]:
        """Each node that is out of service, with Slurm's reason."""
        return self.run(["sinfo", "-h", "--list-reasons", "--format=%N: %E"]).stdout.splitlines()
