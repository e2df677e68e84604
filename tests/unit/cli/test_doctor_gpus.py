"""`pymon doctor` says "every metric" only when that is so, and whom it tried as."""

import os
import pwd

import pytest

from pymon.doctor import gpus
from pymon.doctor.check import Reply


@pytest.fixture
def trial(gpu_node, monkeypatch, tmp_path):
    for name in ("LD_LIBRARY_PATH", "GPU_SIM_DIR"):
        monkeypatch.setenv(name, gpu_node.env[name])
    monkeypatch.setenv("PYMON_CONFIG", str(tmp_path / "site.toml"))
    monkeypatch.setattr(gpus, "unprivileged", lambda user: user)
    return lambda after_faults=False: list(gpus.check_gpus(None, after_faults))


def test_only_the_gpu_that_gives_everything_is_said_to(gpu_node, trial):
    gpu_node.create("--count", 5)
    gpu_node.fault("empty-ring", "--gpu", 1)
    gpu_node.fault("unsupported", "Ecc", "--gpu", 2)
    gpu_node.fault("unsupported", "RegisterEvents", "--gpu", 3)
    for call in ("GetProcessUtilization", "GetProcessesUtilizationInfo"):
        gpu_node.fault("denied", call, "--gpu", 4)
    sound, *others = (check.detail for check in trial())
    assert (
        sound == f"As {pwd.getpwuid(os.getuid()).pw_name}: 1 x NVIDIA H100 80GB HBM3: every metric."
    )
    lacking = [detail.partition("It does not give ")[2] for detail in others]
    assert lacking == ["util_readings.", "ecc_events.", "xid_events.", "process_util_pct."]


@pytest.mark.parametrize("after_faults", [False, True])
def test_a_failed_trial_refers_only_to_faults_that_were_listed(trial, monkeypatch, after_faults):
    monkeypatch.setattr(gpus, "run_as", lambda *_: Reply(1, "", "Permission denied"))
    [check] = trial(after_faults)
    assert ("faults above" in check.fix) == after_faults
