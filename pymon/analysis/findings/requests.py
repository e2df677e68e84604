"""What was requested and not used. These cost queue time and fair share, not GPU-hours."""

import math
from collections.abc import Iterator, Sequence

from pymon.analysis import words
from pymon.analysis.findings.case import Case
from pymon.analysis.findings.sbatch import cpus_option, ram_option, time_option
from pymon.analysis.model import Finding
from pymon.store.job import Job

_SAMPLER_MIB = 50
_LEAST_SAVING_MIB = 1024
_LEAST_SAVING_S = 1800
# After these, a job that runs as it should may well need more than this one used.
_HELD_BACK = ("input_starved", "possible_hang", "out_of_ram")


def overrequested(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    job = case.summary.job
    if job is None or not can_judge_request(case):
        return
    codes = {finding.code for finding in found}
    cpus = min(host.whole.cpus_requested or 0 for host in case.hosts.values())
    if (not codes.intersection(_HELD_BACK) and case.used) or not case.gpus:
        fewer = list(_cpus(case, job, "gpu_unused" in codes))
        yield from fewer
        for line in (line for finding in fewer for line in finding.sbatch):
            cpus = int(line.partition("=")[2]) * math.ceil((job.tasks or 1) / len(job.nodes))
        if "out_of_ram" not in codes:
            yield from _ram(case, job, cpus, changed=any(it.sbatch for it in fewer))
    if job.state == "COMPLETED" and job.attempts == 1:
        yield from _time(case, job)


def can_judge_request(case: Case) -> bool:
    """Only a job that ran to its end, and was seen nearly throughout, shows what it needs."""
    job, span = case.summary.job, case.summary.span
    if job is None or span is None or not case.in_slurm or not case.hosts or not job.nodes:
        return False
    seen_s = min(host.whole.observed_s or 0.0 for host in case.hosts.values())
    whole = seen_s >= 0.8 * (job.elapsed_s or span.seconds)
    whole &= not case.summary.quality.unobserved_nodes
    return whole and job.state in ("COMPLETED", "TIMEOUT")


def _cpus(case: Case, job: Job, gpus_change: bool) -> Iterator[Finding]:
    busiest = max(case.hosts.values(), key=lambda host: host.cores_high or 0.0)
    has, high = busiest.whole.cpus_requested, busiest.cores_high
    if not has or high is None or high >= has * case.limits.cpu_used_pct / 100:
        return
    needs = max(math.ceil(high * (1 + case.limits.headroom_pct / 100)), 2 if case.gpus else 1)
    lines = cpus_option(job, has, needs)
    if lines and has - needs >= 2 and not (gpus_change and job.cpus_per == "gpu"):
        yield case.finding(
            "cpu_overrequested",
            [],
            f"for 95% of the time the job kept at most {high:.1f} of {has} CPUs on a node busy.",
            "Request fewer, and the job may start sooner.",
            sbatch=lines if job.cpus_per != "gpu" or job.ram_per != "cpu" else (),
        )


def _ram(case: Case, job: Job, cpus: int, changed: bool) -> Iterator[Finding]:
    """`changed`: fewer CPUs are suggested, and RAM that is counted by CPU would shrink too."""
    peak = max(host.whole.ram_peak_mib or 0.0 for host in case.hosts.values())
    has = min(host.whole.ram_requested_mib or 0 for host in case.hosts.values())
    needs = peak * (1 + case.limits.headroom_pct / 100) + _SAMPLER_MIB
    spare = peak < has * case.limits.ram_used_pct / 100 and has - needs >= _LEAST_SAVING_MIB
    if peak and job.ram_per != "gpu" and (spare or (changed and job.ram_per == "cpu")):
        yield case.finding(
            "ram_overrequested",
            [],
            f"RAM peaked at {words.size(peak)} of {words.size(has)} on a node.",
            "Request less. If the job reads its data again and again, leave room to cache it."
            if spare
            else "With fewer CPUs, keep the RAM that it needs.",
            sbatch=ram_option(job, needs, cpus),
        )


def _time(case: Case, job: Job) -> Iterator[Finding]:
    if not job.time_limit_s or not job.elapsed_s:
        return
    needs = job.elapsed_s * (1 + 2 * case.limits.headroom_pct / 100)
    spare = job.elapsed_s < job.time_limit_s * case.limits.time_used_pct / 100
    if spare and job.time_limit_s - needs >= _LEAST_SAVING_S:
        yield case.finding(
            "time_overrequested",
            [],
            f"the job took {words.duration(job.elapsed_s)} of {words.duration(job.time_limit_s)}.",
            "If the next run is like this one, a shorter limit lets it start sooner.",
            sbatch=time_option(needs),
        )
