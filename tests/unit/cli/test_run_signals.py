"""Each signal reaches the command once, however it was sent, and nothing outlives pymon."""

import os
import pty
import select
import shlex
import signal
import sys

import pytest

# Real-time signals queue, so a second copy cannot hide by merging with the first. pymon takes
# lower numbers first, so once FENCE has come through, any copy of an earlier signal has too.
QUEUED, FENCE = signal.SIGRTMIN + 1, signal.SIGRTMIN + 5
COUNTER = """
import os, signal
numbers = signal.valid_signals() - {signal.SIGTSTP, signal.SIGCONT}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", os.getppid(), os.getpid(), "!", flush=True)
while True:
    print("got", int(signal.sigwait(numbers)), "!", flush=True)
"""


class Counted:
    def __init__(self, pymon):
        self.process = pymon.start("run", sys.executable, "-c", COUNTER)
        self.pid, self.command = map(int, self.process.stdout.readline().split()[1:3])
        pymon.until(lambda: pymon.sampler(self.process))

    def received(self):
        os.kill(self.pid, FENCE)
        numbers = (int(line.split()[1]) for line in self.process.stdout)
        return list(iter(numbers.__next__, FENCE))


def test_a_signal_arrives_once_whoever_it_was_sent_to(pymon):
    run = Counted(pymon)

    def to_each_process(pid, number):  # As Slurm does
        for target in (pid, *pymon.children(pid)):
            os.kill(target, number)

    # First, while no child of pymon's has ended: two pending SIGCHLDs are one to the kernel.
    os.kill(run.pid, signal.SIGCHLD)
    assert run.received() == [signal.SIGCHLD]
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGWINCH, QUEUED):
        for send in (os.kill, os.killpg, os.kill, os.killpg):
            send(run.pid, number)
            assert run.received() == [number], send
    to_each_process(run.pid, QUEUED)
    assert run.received() == [QUEUED]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_burst_of_signals_is_neither_doubled_nor_thinned(pymon, send):
    run = Counted(pymon)
    for _ in range(10):
        send(run.pid, QUEUED)
    assert run.received() == [QUEUED] * 10
    os.kill(run.pid, QUEUED)
    assert run.received() == [QUEUED]


def test_a_long_suspension_invents_no_signal(pymon):
    run = Counted(pymon)
    os.killpg(run.pid, signal.SIGSTOP)
    select.select([], [], [], 1.5)  # Longer than pymon ever waits for a signal
    os.killpg(run.pid, signal.SIGCONT)
    assert run.received() == []


def test_nothing_is_left_when_pymon_is_killed(pymon):
    run = Counted(pymon)
    pymon.until(lambda: pymon.journal_rows("host"))
    children = pymon.children(run.pid)
    assert len(children) == 4
    run.process.kill()
    run.process.wait()
    pymon.until(lambda: all(pymon.state(pid) == "Z" for pid in children))
    assert pymon("summary").returncode == 0
    assert pymon.jobs()[0]["state"] != "RUNNING"


def test_nothing_is_left_when_the_command_ends(pymon):
    run = Counted(pymon)
    children = pymon.children(run.pid)
    os.kill(run.command, signal.SIGKILL)
    run.process.wait()
    pymon.until(lambda: {pymon.state(pid) for pid in children} == {"Z"})


class Terminal:
    """An interactive bash on a real pseudo-terminal."""

    def __init__(self, pymon):
        self.master, slave = pty.openpty()
        self.pymon, self.unread = pymon, b""
        self.run = shlex.join([*pymon.line, "run", "--", sys.executable])
        pymon.line = ("bash", "--norc", "--noediting", "-i")
        streams = dict.fromkeys(("stdin", "stdout", "stderr"))
        pymon.start(preexec_fn=lambda: os.login_tty(slave), process_group=None, **streams)
        os.close(slave)

    def type(self, text):
        os.write(self.master, text.encode())

    def read_to(self, text):
        def arrived():
            if select.select([self.master], [], [], 0)[0]:
                self.unread += os.read(self.master, 4096)
            return text.encode() in self.unread

        self.pymon.until(arrived)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def python(self, code):
        (self.pymon.home / "program.py").write_text(code)
        self.type(f"{self.run} program.py\n")


@pytest.fixture
def terminal(pymon):
    terminal = Terminal(pymon)
    yield terminal
    os.close(terminal.master)


def test_ctrl_c_arrives_once_and_ctrl_z_and_fg_work(pymon, terminal):
    terminal.python(COUNTER)
    terminal.read_to("ready")
    wrapper, command = map(int, terminal.read_to("!").split())
    try:
        pymon.until(lambda: len(pymon.children(wrapper)) == 4)
        for _ in range(2):
            terminal.type("\x03")
            terminal.read_to(f"got {int(signal.SIGINT)} !")
            os.kill(wrapper, FENCE)
            assert "got" not in terminal.read_to(f"got {FENCE} !")

            terminal.type("\x1a")
            terminal.read_to("Stopped")
            assert (pymon.state(wrapper), pymon.state(command)) == ("T", "T")
            terminal.type("fg\n")
            pymon.until(lambda: "T" not in (pymon.state(wrapper), pymon.state(command)))
    finally:
        os.kill(wrapper, signal.SIGKILL)


def test_a_command_reads_the_terminal_suspends_itself_and_dies_of_ctrl_c(pymon, terminal):
    terminal.python(
        "import os, signal\n"
        "signal.signal(signal.SIGINT, signal.SIG_DFL)\n"
        "print(input('name? ').upper(), os.isatty(1), flush=True)\n"
        "os.kill(os.getpid(), signal.SIGTSTP)\n"
        "input('back again')\n"
    )
    terminal.read_to("name? ")
    terminal.type("ada\n")
    terminal.read_to("ADA True")
    terminal.read_to("Stopped")
    terminal.type("fg\n")
    terminal.read_to("back again")
    terminal.type("\x03")
    assert "Traceback" not in terminal.read_to("See: pymon summary")
    terminal.type("echo code=$?\n")
    terminal.read_to("code=130")
