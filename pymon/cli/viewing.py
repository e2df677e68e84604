"""Defines the commands that show a job: summary and watch.

Each imports its views only when it runs, which keeps --help and shell completion quick.
"""

import json
import sys
from typing import TYPE_CHECKING

import click

from pymon import logs
from pymon.cli.options import (
    job_argument,
    load_runs,
    location_options,
    log_options,
    site_rules,
)
from pymon.logs.options import LogOptions

if TYPE_CHECKING:
    from pymon.analysis.model import Summary

_FOUND_PROBLEMS = 3
_LARGE_ARRAY = 100  # Tasks


@click.command("summary")
@job_argument
@click.option("--json", "as_json", is_flag=True, help="Print everything as one JSON object.")
@click.option("--all", "everything", is_flag=True, help="List every GPU, finding and remark.")
@click.option("--check", is_flag=True, help="Exit with 3 if a problem is found.")
@location_options
@log_options
def summary_command(
    job: str | None,
    as_json: bool,
    everything: bool,
    check: bool,
    cluster: str | None,
    root: str | None,
    log: LogOptions,
) -> None:
    """Say where a job's GPU-hours went, and what to change.

    JOB is a job id (123, 123_4, 123+1), a whole array's id, a recording's directory, or a GPU
    log from nvidia-smi, gpustat, W&B or the like (- for standard input). The default is the job
    that this command runs in, or else your latest. The job may still be running.
    """
    from pymon.analysis.summarize import summarize_all
    from pymon.store.lookup import task_directories
    from pymon.views.document import to_json
    from pymon.views.terminal import Terminal
    from pymon.views.text import to_text

    rules, terminal = site_rules(), Terminal.of(sys.stdout)

    def printed(summary: "Summary") -> tuple[str, str]:
        text = to_json(summary) if as_json else to_text(summary, terminal, everything)
        return text, summary.verdict

    is_recording = log == LogOptions() and not logs.is_log(job)
    tasks = task_directories(job, cluster, root) if is_recording else []
    if len(tasks) < _LARGE_ARRAY:
        text, verdict = printed(summarize_all(load_runs(job, cluster, root, log), rules))
    else:
        from pymon.usage.large_arrays import OutputCache, summarize_on_all_cores

        cache = OutputCache(tasks, rules, "json" if as_json else (terminal, everything))
        if not (found := cache.get()):
            runs = load_runs(job, cluster, root, log)
            cache.note_files()
            found = printed(summarize_on_all_cores(runs, rules))
            cache.put(runs, *found)
        text, verdict = found
    click.echo(text)
    if check and verdict == "problems":
        click.get_current_context().exit(_FOUND_PROBLEMS)


@click.command("watch")
@job_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines, ending with the summary.")
@click.option("--from-now", is_flag=True, help="In a pipe, skip the samples recorded so far.")
@location_options
@log_options
def watch_command(
    job: str | None,
    as_json: bool,
    from_now: bool,
    cluster: str | None,
    root: str | None,
    log: LogOptions,
) -> None:
    """Follow a job live, from any machine that shares its files, and end with its summary.

    It waits for a pending job. Piped, it prints a line for each sample.
    """
    from pymon.analysis.summarize import summarize_all
    from pymon.live.following import Follower
    from pymon.views import watch
    from pymon.views.document import to_document
    from pymon.views.terminal import Terminal
    from pymon.views.text import to_text

    piped = as_json or not sys.stdout.isatty()
    if logs.is_log(job) or log != LogOptions():
        runs = load_runs(job, cluster, root, log)
        if piped and not from_now:
            for _, rows in runs[0].scan("gpu"):
                watch.print_rows("gpu", None, rows, as_json)
    else:
        follower = Follower(job, cluster, root, keeps_rows=not piped)
        if piped:
            watch.print_samples(follower, as_json, from_now)
        elif not watch.show_screen(follower, site_rules()):
            return
        runs = load_runs(follower.job, cluster, root, log)
    summary = summarize_all(runs, site_rules())
    if as_json:
        click.echo(json.dumps({"type": "summary", **to_document(summary)}))
    else:
        click.echo(("\n" if piped else "") + to_text(summary, Terminal.of(sys.stdout)))
