"""What monitoring adds to a job, and to a queue of short jobs, on the testbed."""

import json
import time
from statistics import median

from tests.benchmarks.measuring import report
from tests.cluster.cluster import OUTPUTS, Cluster

# Runs on the login node. All containers share one clock.
TIMER = r"""
import json, subprocess, sys, time

def job(flag):
    script = "date +%s.%N; sleep 1.5; a=$(date +%s.%N); for _ in $(seq 10); do srun true; done; "
    script += "echo $a; date +%s.%N"
    command = ["sbatch", "--parsable", "--hold", "--gres=gpu:4", "-wc1", "-o", "bench.out"]
    job = subprocess.check_output([*command, *flag, "--wrap", script], text=True).strip()
    subprocess.run(["scontrol", "release", job])
    while subprocess.check_output(["squeue", "-hj", job]):
        time.sleep(0.03)
    gone = time.time()
    _, before, after = map(float, open("bench.out").read().split())
    asked = time.time()
    began = subprocess.check_output(["srun", "--gres=gpu:4", "-wc2", *flag, "date", "+%s.%N"])
    while subprocess.check_output(["squeue", "-h"]):
        time.sleep(0.1)
    return float(began) - asked, (after - before) / 10, gone - after

print(json.dumps([[job([]), job(["--gpu-monitor"])] for _ in range(int(sys.argv[1]))]))
"""
ROUNDS = 15
PLUGIN = "optional /usr/local/lib/slurm/gpu_monitor.so"
SHORT_JOB = "gpu-load --util 90 --seconds 2"
# The node's container has a cgroup of its own, which holds all that Slurm runs there.
NODE_CPU_S = """cd /sys/fs/cgroup
[ -e cpu.stat ] && awk '/usage_usec/ { print $2 / 1e6 }' cpu.stat ||
    awk '{ print $1 / 1e9 }' cpuacct/cpuacct.usage"""


def on_the_testbed(benchmark):
    def run(bench):
        cluster = Cluster()
        if (started := cluster.testbed("up", check=False)).returncode:
            print(f"{benchmark.__name__}: skipped. {started.stderr.strip()}")
        else:
            cluster.run(["install", "-d", "-m", "1777", OUTPUTS], user="root")
            benchmark(cluster)

    return run


def report_added(what, flagged, plain, unit, most):
    verdict = "met" if flagged - plain <= most else "MISSED"
    print(f"Added to {what}: {flagged - plain:.0f} {unit} (at most {most}: {verdict})")
    print(f"    with the flag {flagged:.0f} {unit}; without {plain:.0f} {unit}", flush=True)


@on_the_testbed
def delays(cluster):
    rounds = json.loads(cluster.run(["python3", "-c", TIMER, str(ROUNDS)], timeout=900).stdout)
    most_ms = {"a job's start": 50, "each srun inside it": 50, "its end, with sealing": 1000}
    for place, (what, most) in enumerate(most_ms.items()):
        plain, flagged = (1000 * median(each[side][place] for each in rounds) for side in (0, 1))
        report_added(what, flagged, plain, "ms", most)


# Prints the seconds that the line took, the MiB of pymon's processes after it, and when it ended.
ATTACH_TIMER = """a=$(date +%s.%N); {line}; b=$(date +%s.%N); sleep 2
kib=$(for pid in $(pgrep ^pymon); do cat /proc/$pid/smaps_rollup; done | awk '/^Pss:/ {{ n += $2 }}
END {{ print n + 0 }}'); echo $a $b $kib $(date +%s.%N)"""


@on_the_testbed
def without_plugin(cluster):
    def measure(line):
        job = cluster.submit(ATTACH_TIMER.format(line=line), "-N2", "--gres=gpu:4", "--mem=1G")
        wait = f'while [ "$(squeue -hj {job})" ]; do sleep 0.03; done; date +%s.%N'
        gone = float(cluster.run(wait).stdout)
        began, returned, kib, ended = map(float, cluster.output(job).split()[-4:])
        return returned - began, kib / 1024, gone - ended

    print("Two nodes: the line's seconds, pymon's MiB on the first node, and the end's seconds")
    for line in ("srun true", "pymon attach", "srun pymon run true", "pymon run srun true"):
        rounds = [measure(line) for _ in range(5)]
        print(f"    {line}:", *(f"{median(each):.2f}" for each in zip(*rounds, strict=True)))


def run_short_jobs(cluster, count, *options):
    """Return the seconds until all have left the queue, and how many were not sealed by then."""
    flags = ["--parsable", f"--array=1-{count}", "--gres=gpu:1", "--output=/dev/null", *options]
    cluster.run("touch began")
    began = time.monotonic()
    cluster.run(["sbatch", *flags, "--wrap", SHORT_JOB])
    cluster.run('while [ "$(squeue -h)" ]; do sleep 0.1; done', timeout=900)
    seconds = time.monotonic() - began
    unsealed = cluster.run("find .local/share/pymon -name '*.log' -newer began", check=False)
    return seconds, len(unsealed.stdout.splitlines())


@on_the_testbed
def node_cpu(cluster):
    def cpu_ms(*flag):
        before = float(cluster.run(NODE_CPU_S, node="c1", user="root").stdout)
        run_short_jobs(cluster, 1, "-wc1", *flag)
        return 1000 * (float(cluster.run(NODE_CPU_S, node="c1", user="root").stdout) - before)

    plain, flagged = map(
        median, zip(*((cpu_ms(), cpu_ms("--gpu-monitor")) for _ in range(9)), strict=True)
    )
    report_added("a node's CPU time by a two-second job", flagged, plain, "ms", 350)


@on_the_testbed
def short_jobs(cluster):
    results = {}
    for settings in ("default=off", "default=on record_after=60s", "default=on"):
        with cluster.configured(plugstack=f"{PLUGIN} {settings}"):
            rounds = [run_short_jobs(cluster, 48) for _ in range(3)]
        results[settings] = median(seconds for seconds, _ in rounds)
    off, waiting, recording = results.values()
    report("48 two-second jobs, with record_after", waiting, off, "s", "default=off", 1.1)
    print(f"    without record_after {recording:.4g} s, {recording / off:.2f} x")
    print(f"    left unsealed then: {sum(unsealed for _, unsealed in rounds)} of {3 * 48}")
