"""What sbatch, srun and salloc say about the flag."""

import pytest


@pytest.mark.parametrize("command", ["sbatch", "srun", "salloc"])
def test_help_shows_the_flags(cluster, command):
    shown = cluster.run([command, "--help"]).stdout
    assert "--gpu-monitor" in shown
    assert "--gpu-monitor-dir=PATH" in shown


@pytest.mark.parametrize("value", ["5s", "5", "1.5s", "500ms", "2m", "off"])
def test_a_good_interval_is_accepted(cluster, value):
    cluster.run(["sbatch", "--test-only", f"--gpu-monitor={value}", "--wrap=true"])


@pytest.mark.parametrize(
    ("command", "value", "cause"),
    [
        ("sbatch", "fast", "is not an interval"),
        ("srun", "-5s", "is not an interval"),
        ("salloc", "5 s", "is not an interval"),
        ("sbatch", "50ms", "outside this site's limits of 200ms to 1h"),
        ("srun", "2h", "outside this site's limits"),
    ],
)
def test_a_bad_interval_is_refused_with_a_good_one(cluster, command, value, cause):
    payload = "--wrap=echo ran" if command == "sbatch" else "hostname"
    result = cluster.run([command, f"--gpu-monitor={value}", payload], check=False)
    assert result.returncode != 0
    assert result.stdout == ""
    assert cause in result.stderr
    assert "--gpu-monitor=5s" in result.stderr


def test_a_bad_interval_in_the_script_is_refused(cluster):
    script = "#!/bin/sh\n#SBATCH --gpu-monitor=soon\ntrue\n"
    result = cluster.run(["sbatch"], input=script, check=False)
    assert result.returncode != 0
    assert '"soon" is not an interval' in result.stderr
