"""`--gpu-monitor-stacks` and `stacks=` reach the sampler, and only `allow` touches the job."""

import pytest

from tests.cluster.recordings import FAST

ALLOW = "/usr/local/libexec/pymon/allow-stacks"
PLUGIN = "optional /usr/local/lib/slurm/gpu_monitor.so"
PRINT_PATH = 'echo "${PYTHONPATH-unset}"'
# The keeper passes its own environment on to the sampler.
PRINT_SETTING = r"""
for _ in $(seq 50); do
    for pid in $(pgrep pymon-keeper); do
        grep -qsxz PYMON_JOB_ID=$SLURM_JOB_ID /proc/$pid/environ &&
            tr '\0' '\n' </proc/$pid/environ | grep ^PYMON_STACKS= && break 2
    done
    sleep 0.1
done
"""


def outputs(cluster, *jobs):
    cluster.wait(*jobs)
    return [cluster.output(job).split() for job in jobs]


def test_allow_alone_monitors_the_job_and_leads_each_steps_path_once(cluster):
    script = f"""{PRINT_SETTING}
        {PRINT_PATH}
        ls $PYTHONPATH/*.py
        PYTHONPATH=/mine:$PYTHONPATH: srun --export=ALL sh -c '{PRINT_PATH}'"""
    job = cluster.submit(script, "--gpu-monitor-stacks=allow", "--export=NONE")
    assert outputs(cluster, job) == [
        ["PYMON_STACKS=allow", ALLOW, f"{ALLOW}/sitecustomize.py", f"{ALLOW}:/mine:"]
    ]


@pytest.mark.harm
def test_without_allow_the_job_is_untouched(cluster):
    cases = {
        (FAST,): ["PYMON_STACKS=on"],
        ("--gpu-monitor-stacks=on",): ["PYMON_STACKS=on"],
        (FAST, "--gpu-monitor-stacks=off", "--export=NONE"): ["PYMON_STACKS=off"],
        ("--gpu-monitor-stacks=off",): [],
        ("--gpu-monitor=off", "--gpu-monitor-stacks=allow"): [],
    }
    jobs = [cluster.submit(PRINT_SETTING + PRINT_PATH, *flags) for flags in cases]
    assert outputs(cluster, *jobs) == [[*setting, "unset"] for setting in cases.values()]


@pytest.mark.harm
def test_the_sites_default_holds_for_monitored_jobs_that_do_not_choose(cluster):
    cases = {
        (FAST,): ["PYMON_STACKS=allow", ALLOW],
        ("--gpu-monitor-stacks=on",): ["PYMON_STACKS=on", "unset"],
        (): ["unset"],
    }
    with cluster.configured(plugstack=f"{PLUGIN} stacks=allow"):
        jobs = [cluster.submit(PRINT_SETTING + PRINT_PATH, *flags) for flags in cases]
        assert outputs(cluster, *jobs) == list(cases.values())


@pytest.mark.harm
def test_a_very_long_path_is_never_cut_and_never_stops_the_job(cluster):
    measure = "srun --gpu-monitor-stacks=allow sh -c 'echo ${#PYTHONPATH}'"
    for length, added in ((100_000, len(ALLOW) + 1), (131_040, 0)):
        result = cluster.run(f"PYTHONPATH=$(printf %0{length}d 0) {measure}")
        assert int(result.stdout) == length + added


@pytest.mark.parametrize(("command", "value"), [("sbatch", "yes"), ("srun", ""), ("salloc", "ON")])
def test_a_bad_value_is_refused(cluster, command, value):
    payload = "--wrap=echo ran" if command == "sbatch" else "hostname"
    result = cluster.run([command, f"--gpu-monitor-stacks={value}", payload], check=False)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert "--gpu-monitor-stacks=on, off or allow" in result.stderr
