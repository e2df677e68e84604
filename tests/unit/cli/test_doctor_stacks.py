"""What `pymon doctor` says of stacks. tests/cluster/test_yama.py has the kernel's own refusals."""

import pytest

from pymon.config import Config
from pymon.doctor.stacks import examine
from pymon.recording.launch import ALLOW_STACKS_DIRECTORY as ALLOW
from pymon.system import py_spy

REFUSE = "echo 'Permission Denied: Try running again with elevated permissions'"
ONLY_WITH_ALLOW = f"grep -qz ^PYTHONPATH= /proc/$5/environ && echo [] || {REFUSE}"


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYMON_CONFIG", str(tmp_path / "site.toml"))
    return tmp_path / "site.toml"


def test_the_real_py_spy_reads_a_process_beside_it(site):
    if py_spy.ptrace_scope() > 1:
        pytest.skip("this kernel lets nothing unprivileged read stacks")
    assert py_spy.find(Config())
    assert examine(ALLOW, "allow").status == "ok"


@pytest.mark.parametrize(
    ("script", "scope", "directory", "default", "status", "words"),
    [
        ("echo []", 0, ALLOW, "off", "skipped", "--gpu-monitor-stacks=on"),
        (ONLY_WITH_ALLOW, 1, ALLOW, "on", "warning", "--gpu-monitor-stacks=allow"),
        (ONLY_WITH_ALLOW, 1, ALLOW, "allow", "ok", "only with `allow`"),
        (REFUSE, 1, "/gone", "allow", "warning", "/gone/sitecustomize.py cannot be read"),
        (REFUSE, 3, ALLOW, "on", "warning", "nothing unprivileged"),
        (REFUSE, 0, ALLOW, "on", "warning", "seccomp"),
        ("echo Unsupported version", 0, ALLOW, "on", "warning", "failed: Unsupported version"),
    ],
)
def test_each_answer_has_its_advice(
    site, monkeypatch, script, scope, directory, default, status, words
):
    program = site.with_name("py-spy")
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    site.write_text(f'py_spy = "{program}"')
    monkeypatch.setattr(py_spy, "ptrace_scope", lambda: scope)
    monkeypatch.setenv("PYTHONPATH", ALLOW)  # As in a job that has `allow` itself
    check = examine(directory, default)
    assert check.status == status
    assert words in f"{check.detail} {check.fix}"


@pytest.mark.parametrize(
    ("text", "words"),
    [("stacks = false", "turned off in {site}"), ('py_spy = "/gone"', "py-spy was not found")],
)
def test_a_setting_that_rules_stacks_out_is_named(site, text, words):
    site.write_text(text)
    assert words.format(site=site) in examine(ALLOW, "on").detail
