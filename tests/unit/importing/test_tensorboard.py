"""Event files, as real libraries wrote them, and as a crash leaves them."""

import pandas
import pytest

import pymon
from pymon.importing.tensorboard import read_scalars
from tests.unit.importing.made_files import REAL, curve, ended, events, recorded

[PYTORCH] = (REAL / "pytorch").iterdir()


@pytest.mark.parametrize("library", ["pytorch", "tensorboardX"])
def test_a_summary_writers_scalars_reach_the_summary_and_pandas(made, add, library):
    job = ended(made())
    said = add(REAL / library, "--into", 100)
    assert "added 22 values of loss, lr and val/accuracy" in said
    assert "not scalars, such as images, are left out: 2" in said
    losses = [None if step == 7 else pytest.approx(1 / step) for step in range(1, 11)]
    assert recorded(job) == {
        "loss": losses,
        "lr": pytest.approx([0.1] * 10),
        "val/accuracy": [0.25, 0.5],
    }
    assert recorded(job, "second")["loss"] == list(range(1, 11))
    assert len(pandas.read_parquet(job.path / "metrics")) == 22
    # The accuracy is logged by epoch, which must not disturb the count of steps.
    training = pymon.summary(job)["training"]
    assert (training["steps"], training["time_per_step_s"]) == (100, pytest.approx(0.1))


def test_keras_keeps_training_and_validation_apart(made, add):
    start_s = min(int(path.name.split(".")[3]) for path in REAL.glob("keras/*/*"))
    job = ended(made(start=1000 * start_s))
    add(REAL / "keras/validation", "--into", 100)
    add(REAL / "keras", "--into", 100)
    found = recorded(job)
    assert found["train/epoch_loss"] == pytest.approx([1.20332, 1.01551, 0.86219], rel=1e-4)
    assert found["validation/epoch_loss"] == pytest.approx([1.07988, 0.91473, 0.77987], rel=1e-4)


def test_a_file_that_is_cut_anywhere_gives_what_is_whole(tmp_path):
    content, path, counts = PYTORCH.read_bytes(), tmp_path / PYTORCH.name, []
    whole = read_scalars(PYTORCH).curves["loss"]
    for size in range(0, len(content), 13):
        path.write_bytes(content[:size])
        losses = read_scalars(path).curves.get("loss", [])
        assert losses == whole[: len(losses)]
        counts.append(len(losses))
    assert counts == sorted(counts)
    assert set(counts) == set(range(11))


def test_a_changed_byte_never_gives_a_wrong_value(tmp_path):
    path = events(tmp_path, curve([1, 2, 3], 0.5))
    content, whole = path.read_bytes(), read_scalars(path).curves["loss"]
    for place in range(12, len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        found = read_scalars(path)
        assert set(found.curves) <= {"loss"}
        assert set(found.curves.get("loss", [])) < set(whole)
        assert "amaged" in " ".join(found.notes)


def test_a_foreign_file_is_left_out_and_the_others_are_taken(made, add, tmp_path):
    job = ended(made())
    events(tmp_path / "run", curve([1]))
    (tmp_path / "run/events.out.tfevents.1.c1").write_text("This is plain text.")
    assert "left out.\n  It is not a TensorBoard event file." in add(
        tmp_path / "run", "--into", 100
    )
    assert recorded(job) == {"loss": [1]}


def test_a_record_that_is_too_large_to_read_is_counted(monkeypatch):
    monkeypatch.setattr("pymon.importing.tensorboard._LARGEST_SCALAR_RECORD", 100)
    scalars = read_scalars(PYTORCH)
    assert len(scalars.curves["loss"]) == 10
    assert any(note.startswith("Records of over") for note in scalars.notes)
