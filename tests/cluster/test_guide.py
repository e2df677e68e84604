"""The researchers' guide, typed as it stands on real Slurm. Its pages run side by side.

A page shows some paragraphs of a command's output. Each must be printed again, with the same
findings and functions. UPDATE_GOLDEN=1 writes this run's paragraphs into the pages.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

from pymon.analysis.findings import CHECKS
from tests.cluster.cluster import TESTBED, USER
from tests.cluster.recordings import folder
from tests.release import download_wheels

pytestmark = pytest.mark.extended
ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guide"
UPDATE = bool(os.environ.get("UPDATE_GOLDEN"))
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
# These pages' jobs never end. Each command waits for this many seconds of their life.
NEVER_END = {"stuck": {"attach": 15, "summary": 170}, "finish": {"summary": 130}}
USERS = {"finish": "user2", "died": "user3"}  # For `top` and `list` to show that page's job alone
# The site's own Python stands in for the researcher's, and pip finds its packages beside the job.
ENVIRONMENT = "export PATH=$PATH:/opt/pymon/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=$PWD/wheels"


def blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def paragraphs(text):
    return [each for each in text.strip("\n").split("\n\n") if each.strip()]


def label(paragraph):
    return re.sub(r"\d+", "", paragraph.split()[0])


def claims(text):
    """Pick what stays the same from run to run."""
    words = " ".join(text.split())
    found = set(re.findall(r"\w+", words)) & {*CHECKS, "Fine", "COMPLETED", "FAILED", "RUNNING"}
    return found | set(re.findall(r"\.py:\d+ in \w+", words)) | set(map(label, paragraphs(text)))


class Reader:
    """Follows one page, in a directory of its own."""

    def __init__(self, cluster, terminal, page, scratch):
        self.cluster, self.terminal, self.page, self.scratch = cluster, terminal, page, scratch
        self.name, self.text = page.stem, page.read_text()
        self.user = USERS.get(self.name, USER)
        self.home = f"/home/{self.user}/guide/{self.name}"
        self.exports, self.ids, self.started, self.missing = [ENVIRONMENT], {}, None, {}

    def in_shell(self, command):
        return "; ".join([f"cd {self.home}", *self.exports, command])

    def run(self, command, input=""):
        done = self.cluster.run(
            self.in_shell(f"exec 2>&1; {command}"), user=self.user, input=input, timeout=400
        )
        return done.stdout

    def copy_in(self, path, directory):
        target = f"{self.cluster.container('login')}:{self.home}/{directory}"
        subprocess.run(["docker", "cp", "--quiet", path, target], check=True)

    def follow(self):
        self.cluster.run(f"rm -rf {self.home}; mkdir -p {self.home}/traces", user=self.user)
        first = (GUIDE / "first-job.md").read_text()
        scripts = [each for each in blocks(self.text + first, "bash") if each.startswith("#!")]
        self.run("cat >job.sh", scripts[0])
        self.run("cat >train.py", Path(__file__).with_name("experiment.py").read_text())
        if self.name == "without-plugin":
            self.run("rm -rf ~/pymon-env; cp -r /run/install/source/* .")
            download_wheels(self.cluster.python_version(), self.scratch / "wheels")
            self.copy_in(self.scratch / "wheels", ".")
            rows = (f"2026/03/01 12:{n:02}:00.000, 0, 35 %\n" for n in range(60))
            self.run("cat >gpu.csv", "timestamp, index, utilization.gpu [%]\n" + "".join(rows))
        for trace in ROOT.glob("tests/data/traces/rank*") if self.name == "idle" else ():
            self.copy_in(trace, "traces")
        updated = COMMAND.sub(lambda found: self.type(*found.groups()), self.text)
        if self.name == "own-tools":
            self.run("python -", self.real(blocks(self.text, "python")[-1]))
        if UPDATE:
            self.page.write_text(updated)
        return self.missing

    def real(self, text):
        return re.sub(r"\b47\d\d(?!\d)", lambda found: self.ids[found[0]], text)

    def type(self, command, shown):
        """Run one command, and return it with the paragraphs of its output that the page shows."""
        printed = self.output_of(self.real(command))
        print(f"{self.name}$ {command}\n{printed[-3000:]}")
        if shown.startswith("Submitted"):
            self.ids[shown.split()[-1]] = printed.split()[-1]
        if not UPDATE:
            if missing := claims(shown) - claims(printed):
                self.missing[command] = missing
            return f"$ {command}\n{shown}"
        for in_page, real in self.ids.items():
            printed = re.sub(rf"\b{real}(?!\d)", in_page, printed)
        labels = set(map(label, paragraphs(shown)))
        kept = [each for each in paragraphs(printed) if label(each) in labels or "*" in labels]
        return f"$ {command}\n" + "\n".join(f"{each}\n" for each in kept)

    def output_of(self, command):
        program, verb, *_ = shlex.split(command)
        if program == "export":
            self.exports.append(command)
        elif program == "pymon" and self.name in NEVER_END:
            self.cluster.wait_running(next(iter(self.ids.values())), timeout=300)
            self.started = self.started or time.monotonic()
            time.sleep(max(self.started + NEVER_END[self.name].get(verb, 0) - time.monotonic(), 0))
            if verb == "watch":
                return self.screen_of(command)
        elif program == "pymon" and verb != "watch":
            self.cluster.wait(*self.ids.values(), timeout=400)
            if verb == "export" and "--to" in command:
                return self.export_on_the_host(shlex.split(command))
        return self.run(command)

    def screen_of(self, command):
        words = [str(TESTBED), "exec", "--user", self.user, "bash", "-c", self.in_shell(command)]
        self.terminal("new-session", "-d", "-x", "80", "-y", "30", shlex.join(words))

        def screen():
            text = self.terminal("capture-pane", "-p")
            has_both = text.count("train.py:") == 2 and "c1:0" in text and "c2:0" in text
            return has_both and "no GPU" not in text and text

        seen = self.cluster.until(screen, "both ranks' GPUs and lines")
        self.terminal("send-keys", "q")
        return seen

    def export_on_the_host(self, words):
        """The testbed has no trackers, so they get a copy of the recording."""
        words[2] = str(self.cluster.copy_out(folder(self.cluster, words[2]), self.scratch))
        env = os.environ | {"HOME": str(self.scratch), "COMET_ERROR_TRACKING_ENABLE": "false"}
        subprocess.run([sys.executable, "-m", *words], cwd=self.scratch, env=env, check=True)
        return ""


def test_every_page(cluster, terminal, tmp_path, request):
    request.addfinalizer(cluster.cancel_all)
    request.addfinalizer(
        lambda: cluster.run(f"cd ~{USER} && rm -rf pymon-env bin/pymon guide", user="root")
    )
    for user in USERS.values():
        cluster.run("rm -rf .local/share/pymon", user=user)
    readers = [Reader(cluster, terminal, page, tmp_path) for page in sorted(GUIDE.glob("*.md"))]

    def follow(reader):
        try:
            return reader.follow()
        finally:
            if reader.name in NEVER_END and reader.ids:
                reader.run(f"scancel {' '.join(reader.ids.values())}")

    # Ids as long as the pages' keep the columns aligned.
    with (
        cluster.configured(slurm={"FirstJobId": "5000"}) if UPDATE else nullcontext(),
        ThreadPoolExecutor(len(readers)) as pool,
    ):
        missing = list(pool.map(follow, readers))
    assert [each for each in missing if each] == []
    for line in "".join(blocks((ROOT / "docs/admins/reports.md").read_text(), "sh")).splitlines():
        cluster.run(f"cd guide && {line}")
    written = set(cluster.run("find guide -size +0 -printf '%f '").stdout.split())
    assert {
        "first.html",
        "first.pdf",
        "sweep.csv",
        "scaling.pdf",
        "hours.pdf",
        "month.html",
    } <= written
    assert list(tmp_path.glob("runs/gpu/**/events.out.tfevents.*"))
    assert list(tmp_path.rglob("*.zip")) and list(tmp_path.rglob("*.wandb"))
