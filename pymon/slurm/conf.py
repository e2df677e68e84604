"""Reads Slurm's settings: from slurm.conf where possible, which costs the controller nothing."""

import glob
import math
import os
import re
from contextlib import suppress

from pymon.slurm import commands
from pymon.slurm.commands import expand_hostlist, expand_numbers, text_or_none
from pymon.text.number_text import whole_number

# The second is where slurmd keeps its copy on a configless site.
_USUAL_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf", "/usr/local/etc/slurm.conf")
_PAIR = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


class SlurmConf:
    """The cluster's settings and one node's, with keys in lower case. Empty if unreadable."""

    def __init__(self, node: str = "") -> None:
        self.settings: dict[str, str] = {}
        self.node: dict[str, str] = {}
        self.is_complete = True  # False if an included file cannot be read here
        self._node_name = node
        self._node_defaults: dict[str, str] = {}
        self._files_read: set[str] = set()
        paths = [os.environ["SLURM_CONF"]] if os.environ.get("SLURM_CONF") else _USUAL_FILES
        if path := next(filter(os.path.exists, paths), None):
            self._directory = os.path.dirname(path)
            self._read(path)

    @property
    def schedules_gpus(self) -> bool | None:
        """Whether Slurm hands out this node's GPUs. If not, a job may use any without asking."""
        if not self.settings:
            return None
        if "gpu" not in self.settings.get("grestypes", "").lower().split(","):
            return False
        # A dynamic node is not listed.
        return not self.node or bool(re.search(r"(?:^|,)gpu\b", self.node.get("gres", "").lower()))

    @property
    def node_cpus(self) -> int | None:
        """The most CPUs that a job can have of the node."""
        if not self.node:
            return os.cpu_count()
        threads = self._number("threadspercore") or 1
        per_board = self._number("socketsperboard")
        sockets = (
            per_board * (self._number("boards") or 1) if per_board else self._number("sockets")
        )
        layout = (sockets or 1, self._number("corespersocket") or 1, threads)
        cpus = self._number("cpus") or self._number("procs") or math.prod(layout)
        per_core = threads if cpus == math.prod(layout) else 1
        reserved = len(expand_numbers(self.node.get("cpuspeclist", "")))
        return cpus - (reserved or (self._number("corespeccount") or 0) * per_core)

    @property
    def node_ram_mib(self) -> int | None:
        """The most RAM that a job can have of the node. None where Slurm is not told."""
        if not self.node:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        ram_mib = self._number("realmemory")
        return ram_mib and ram_mib - (self._number("memspeclimit") or 0)

    def _number(self, key: str) -> int | None:
        return whole_number(self.node.get(key))

    def _read(self, path: str) -> None:
        self._files_read.add(os.path.realpath(path))
        try:
            with open(path, errors="replace") as file:
                text = file.read()
        except OSError:
            self.is_complete = False
            return
        for line in re.sub(r"\\[ \t]*\n", "", re.sub(r"(?<!\\)#.*", "", text)).splitlines():
            if included := re.match(r"\s*include\s+(\S+)", line, re.IGNORECASE):
                name = included[1].replace("%c", self.settings.get("clustername", "").lower())
                pattern = os.path.join(self._directory, name)
                for match in sorted(glob.glob(pattern)) or [pattern]:
                    if os.path.realpath(match) not in self._files_read:
                        self._read(match)
            else:
                self._take({key.lower(): a or b for key, a, b in _PAIR.findall(line)})

    def _take(self, pairs: dict[str, str]) -> None:
        names = pairs.get("nodename")
        if names is None:
            self.settings |= pairs
        elif names.upper() == "DEFAULT":
            self._node_defaults |= pairs
        elif self._node_name in expand_hostlist(names):
            self.node = self._node_defaults | pairs


def controller_settings() -> dict[str, str]:
    """Ask the controller for its settings, cgroup.conf's too. Keys are in lower case."""
    pairs = re.findall(r"^(\w+) *= (.*)$", commands.run("scontrol", "show", "config"), re.MULTILINE)
    return {key.lower(): value.strip() for key, value in pairs if text_or_none(value.strip())}


def settings() -> dict[str, str]:
    """Return slurm.conf's settings, or else the controller's. Empty if neither can be had."""
    conf = SlurmConf()
    with suppress(commands.NoAnswerError):
        return conf.settings if conf.settings and conf.is_complete else controller_settings()
    return {}


def local_cluster() -> str | None:
    """Return the name of the cluster that squeue answers for."""
    if name := os.environ.get("SLURM_CLUSTER_NAME"):
        return name
    return (SlurmConf().settings or settings()).get("clustername", "").lower() or None


def may_hide_jobs() -> bool:
    """Tell whether squeue may leave out other users' jobs, as it does under PrivateData=jobs."""
    if os.geteuid() == 0:
        return False
    known = settings()
    return not known or bool(re.search("job|all", known.get("privatedata", "").lower()))
