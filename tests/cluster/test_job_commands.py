"""summary, path, list and run, for jobs in each state."""

import json

from tests.cluster.recordings import AWAIT_SAMPLER, FAST, ROOT, folder, node_uuids, summary


def refusal(cluster, *arguments):
    result = cluster.run(["pymon", *map(str, arguments)], check=False)
    assert (result.returncode, result.stdout) == (1, "")
    return " ".join(result.stderr.split())


def test_a_running_job_can_be_read_and_is_left_unsealed(cluster):
    script = f"gpu-load --util 60 --seconds 60 & {AWAIT_SAMPLER} sleep 2; echo ready; wait"
    job = cluster.submit(script, FAST, "--gres=gpu:2", "--job-name=live one")
    cluster.wait_for_output(job, "ready")
    result = summary(cluster, job)
    assert (result["job"]["state"], result["job"]["name"]) == ("RUNNING", "live one")
    assert [50 < gpu["util_mean_pct"] < 70 for gpu in result["gpus"]] == [True, True]
    text = cluster.run(["pymon", "summary", str(job)]).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    assert "live one" in cluster.run("pymon list").stdout
    assert folder(cluster, job) == f"{ROOT}/{job}"
    assert cluster.run(f"ls {ROOT}/{job}/journal").stdout
    cluster.run(f"scancel {job}")


def test_an_array_is_read_whole_or_by_task(cluster):
    script = f"{AWAIT_SAMPLER} gpu-load --util $((30 * SLURM_ARRAY_TASK_ID)) --seconds 3"
    array = cluster.submit(script, FAST, "--gres=gpu:1", "--array=1-3")
    cluster.wait(array)
    peaks = [gpu["util_max_pct"] for gpu in summary(cluster, array)["gpus"]]
    assert sorted(round(peak / 30) for peak in peaks) == [1, 2, 3]
    task = summary(cluster, f"{array}_2")
    assert task["job"]["id"] == f"{array}_2"
    assert [round(gpu["util_max_pct"] / 30) for gpu in task["gpus"]] == [2]
    assert len(cluster.run(["pymon", "path", str(array)]).stdout.splitlines()) == 3


def test_an_unknown_job_is_called_unknown(cluster):
    message = refusal(cluster, "summary", 9999999)
    assert "9999999" in message
    assert "pymon list" in message


def test_a_pending_job_is_called_pending(cluster):
    job = cluster.submit("true", FAST, "--hold")
    message = refusal(cluster, "summary", job)
    cluster.run(f"scancel {job}")
    assert "pending" in message.lower()


def test_a_job_without_the_flag_is_told_of_it(cluster):
    job = cluster.submit("true")
    cluster.state(job)
    assert "--gpu-monitor" in refusal(cluster, "summary", job)


def test_inside_a_job_summary_means_that_job(cluster):
    job = cluster.submit(f"{AWAIT_SAMPLER} pymon summary --json", FAST)
    cluster.wait(job)
    assert json.loads(cluster.output(job))["job"]["id"] == str(job)


def test_pymon_run_records_a_job_that_has_no_flag(cluster):
    run = "pymon run --interval 500ms -- sh -c 'gpu-load --util 50 --seconds 3; exit 4' 2>/dev/null"
    job = cluster.submit(f"echo $SLURM_JOB_GPUS; {run}; echo $?", "--gres=gpu:1", "-w", "c2")
    cluster.wait(job)
    number, exit_code = cluster.output(job).split()
    (gpu,) = summary(cluster, job)["gpus"]
    assert exit_code == "4"
    assert gpu["uuid"] == node_uuids(cluster, "c2")[int(number)]
    assert 45 < gpu["util_max_pct"] < 58
