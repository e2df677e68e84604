from pymon.analysis import comparison
from pymon.analysis.summarize import summarize_all
from pymon.views import report


def plot(runs, *arguments, **options):
    return report.draw(runs, summarize_all(runs), *arguments, **options)


def compare_jobs(jobs, **options):
    summaries = [summarize_all(runs, rate=options.get("throughput")) for runs in jobs]
    return comparison.compare_jobs(summaries, **options)
