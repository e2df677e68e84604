"""Users who have numbers but no accounts, and ways to act as them."""

import errno
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest

from pymon.config import load_config
from pymon.recording import access, destination, files
from pymon.recording.launch import Launch

USERS, STAFF = 54000, 54001
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

# Other users may be unable to reach this Python, so all is imported before root is given up.
_COMMAND = """
import os, sys
from pymon.system import limits
limits.bound_libraries()
import encodings.idna, multiprocessing.popen_fork, zoneinfo, _strptime, pandas
import pymon.cli.group, pymon.summaries.own, pymon.views.usage, pymon.views.top, pymon.views.summary
pymon.cli.group.contexts()
uid, *groups = map(int, sys.argv.pop(1).split())
os.setgroups(groups), os.setgid(groups[0]), os.setuid(uid)
pymon.cli.group.run_and_exit()
"""


class Person(NamedTuple):
    uid: int
    groups: tuple[int, ...]

    def does(self, work, *arguments, umask=0o022):
        """Return what the function returns in a child process that is this person."""
        reader, writer = os.pipe()
        if not (child := os.fork()):
            try:
                os.setgroups(self.groups)
                os.setgid(self.groups[0])
                os.setuid(self.uid)
                os.umask(umask)
                os.write(writer, pickle.dumps(work(*arguments)))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            answer = pipe.read()
        os.waitpid(child, 0)
        assert answer, "the child failed"
        return pickle.loads(answer)

    def reads(self, paths):
        """Say which of the paths this person can open."""
        return self.does(lambda: [path for path in paths if _opens(path)])

    def runs(self, *arguments):
        identity = " ".join(map(str, [self.uid, *self.groups]))
        words = [sys.executable, "-c", _COMMAND, identity, *map(str, arguments)]
        env = os.environ | {"HOME": "/nonexistent"}
        done = subprocess.run(words, capture_output=True, text=True, timeout=120, cwd="/", env=env)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def owns(self, top):
        for path in (top, *top.rglob("*")):
            os.chown(path, self.uid, self.groups[0], follow_symlinks=False)
        return top


OWNER, PEER = Person(54010, (USERS,)), Person(54011, (USERS,))
HELPER, MEMBER = Person(54012, (STAFF,)), Person(OWNER.uid, (USERS, STAFF))


def _opens(path):
    try:
        os.close(os.open(path, os.O_RDONLY))
    except PermissionError:
        return False
    return True


def directory(path, mode, uid=0, group=0):
    path.mkdir(parents=True, exist_ok=True)
    os.chown(path, uid, group)
    path.chmod(mode)
    return path


def configure(root=None, group=STAFF):
    settings = {"dir": root, "group": group}
    lines = (f'{key} = "{value}"\n' for key, value in settings.items() if value)
    path = Path(os.environ["PYMON_CONFIG"])
    path.write_text("".join(lines))
    path.chmod(0o644)


def record(job_id="7", chosen_root=None):
    """Make a recording's directories and files as the sampler does, and return all its paths."""
    launch = Launch(job_id, "alpha", "c1", chosen_root=chosen_root and str(chosen_root))
    path = destination.prepare_directory(launch, load_config())
    files.write_json(path / "job.0.json", {})
    access.make_subdirectory(path / "nodes")
    files.write_json(path / "nodes/c1.0.1.json", {})
    return [path, *path.rglob("*")]


def without_acls(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    monkeypatch.setattr(os, "setxattr", refuse)


def permissions(*paths):
    return {
        path: (status.st_mode, status.st_uid, status.st_gid, attributes)
        for path in paths
        for status in [path.lstat()]
        for attributes in [[os.getxattr(path, name) for name in os.listxattr(path)]]
    }
