"""What users call their jobs, settings and metrics can control no terminal and run no formula."""

import csv
import io
import json

import pytest

from pymon.exporters.comet import write_experiment
from pymon.recording import journal
from tests.unit.cli.test_outputs import wandb_records
from tests.unit.cli.test_trackers import export_of
from tests.unit.store.made_recordings import now_ms
from tests.unit.store.made_running import AT_WORK, Running

TEXT = "=cmd\x1b[2J\x07\r\n\x7f\x9b\u202e\u2028end"


def job(root, raw_id, ended=True):
    names = dict.fromkeys(("name", "account", "partition"), TEXT)
    made = Running(root, raw_id, **names).node([(1000, AT_WORK)])
    cell = TEXT.replace("\r\n", "")  # Its owner can put anything else into a journal.
    tables = {
        "params": [{"name": cell, "value": json.dumps(f"{TEXT}{raw_id}")}],
        "marks": [{"text": cell}],
        "metrics": [{"step": 1, "name": cell, "value": raw_id}],
    }
    text = journal.header("c1", 0, tuple(tables))
    text += "".join(journal.lines(name, made.start + 9000, rows) for name, rows in tables.items())
    (made.path / "journal/c1.0.0.log").write_text(text)
    return made.ended(state="COMPLETED", end_ms=now_ms() - 1000) if ended else made


@pytest.fixture
def jobs(pymon):
    return [job(pymon.root, 1), job(pymon.root, 2), job(pymon.root, 3, ended=False)]


def output(pymon, line):
    result = pymon(*line.split(), text=False, env={"PATH": ""})
    assert result.returncode == 0, result.stderr
    text = result.stdout.decode()
    assert text.replace("\n", "").isprintable() and "cmd" in text
    return text


@pytest.mark.parametrize(
    "line",
    ["list", "summary 1 --all", "compare 1 2", "usage --by account", "top", "top --prometheus -"],
)
def test_a_terminal_gets_escapes(pymon, jobs, line):
    output(pymon, line)


@pytest.mark.parametrize(
    "line",
    ["compare 1 2", "usage --by account", "export 1 --table marks", "export 1 --table params"],
)
def test_a_csv_has_a_line_for_each_row_and_no_formula(pymon, jobs, line):
    text = output(pymon, f"{line} --to csv")
    rows = list(csv.reader(io.StringIO(text)))
    assert len(rows) == text.count("\n")
    assert [cell for row in rows for cell in row if cell.startswith("=")] == []


def assert_printable(value):
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            assert_printable(each)
    assert not isinstance(value, str) or value.replace("\n", "").isprintable()


def test_comet_gets_escapes(jobs, tmp_path):
    write_experiment(export_of(jobs[0]), "a", None, tmp_path)
    text = (tmp_path / "messages.json").read_text()
    assert "train/=cmd" in text
    assert_printable(list(map(json.loads, text.splitlines())))


def test_wandb_gets_escapes(pymon, jobs):
    pymon("export", "1", "--to", "wandb", "--offline")
    [path] = pymon.home.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    items = [*run.config.update, *(item for record in records for item in record.history.item)]
    sent = [
        run.display_name,
        *([it.key, *it.nested_key, json.loads(it.value_json)] for it in items),
    ]
    assert "train/=cmd" in str(sent)
    assert_printable(sent)
