"""What one stack says: which line is the user's own, and what the program does there."""

import pytest

from pymon.classifiers.frames import Frame, read_stack
from tests.unit.analysis import made_stacks as stacks
from tests.unit.analysis.made_stacks import MAIN, library, own, torch

COMPILE_FX = "torch/_inductor/compile_fx.py"


@pytest.mark.parametrize(
    ("activity", "frames"),
    [
        ("saving_checkpoint", [("lightning/pytorch/trainer/trainer.py", "save_checkpoint")]),
        ("loading_data", [("pytorch_lightning/loops/fetchers.py", "__next__")]),
        ("saving_checkpoint", [("transformers/trainer.py", "_save_checkpoint")]),
        (
            "waiting_for_ranks",
            [
                ("transformers/trainer.py", "_save_checkpoint"),
                ("torch/distributed/distributed_c10d.py", "barrier"),
            ],
        ),
        (
            "downloading",
            [
                ("transformers/modeling_utils.py", "from_pretrained"),
                ("huggingface_hub/file_download.py", "http_get"),
            ],
        ),
        ("compiling", [("jax/_src/pjit.py", "cache_miss"), ("jax/_src/compiler.py", "compile")]),
        ("saving_checkpoint", [("orbax/checkpoint/checkpoint_manager.py", "save")]),
        ("loading_data", [("tensorflow/python/data/ops/iterator_ops.py", "__next__")]),
        ("compiling", [("tensorflow/python/framework/func_graph.py", "func_graph_from_py_func")]),
        ("logging", [("wandb/sdk/wandb_run.py", "log"), ("requests/api.py", "post")]),
        ("cpu_code", [("sklearn/metrics/_ranking.py", "roc_auc_score")]),
    ],
)
def test_libraries_are_known_by_their_frames(activity, frames):
    reading = read_stack([MAIN, *(library(*frame) for frame in frames)], "running")
    assert (reading.frame, reading.activity) == (MAIN, activity)


def test_a_users_directory_is_no_library_whatever_its_name():
    frame = Frame("/home/user1/torch/datasets/load.py", "load", 4)
    assert read_stack([MAIN, frame], "running")[:3] == (frame, None, "cpu_code")


def test_an_installed_program_counts_as_the_users_own():
    mine = library("mytrainer/loop.py", "fit")
    script = Frame("/opt/env/bin/mytrainer", "<module>", 8)
    assert read_stack([script, mine, torch("serialization.py", "save")]).frame == mine


def test_what_a_library_runs_as_it_loads_is_importing_but_the_users_download_is_not():
    request = Frame("/usr/lib/python3.12/urllib/request.py", "Request", 1)
    assert read_stack([*stacks.IMPORT, request])[1:3] == ("import torch", "importing")
    users = own("<module>", 9, file="weights.py")
    assert read_stack([*stacks.IMPORT[:2], users, request]).activity == "downloading"


def test_a_launcher_that_loads_pytorch_is_one_place():
    script = Frame("/opt/env/bin/torchrun", "<module>", 5)
    reading = read_stack([script, *stacks.IMPORT[1:], torch("library.py", "__init__")])
    assert reading[:3] == (script, "import torch", "importing")


def test_a_checkpoint_by_pickle_has_no_frame_of_its_own():
    reading = read_stack([MAIN, own("save", 20, "pickle.dump open")], "io")
    assert reading.activity == "saving_checkpoint"


@pytest.mark.parametrize(
    ("activity", "frames"),
    [
        ("running_model", ["comet_ml/patching.py:wrapper", "torch/autograd/__init__.py:backward"]),
        ("cpu_code", ["mlflow/utils/safety.py:patched", "sklearn/base.py:fit"]),
        ("running_model", ["torch/nn/modules/module.py:_call_impl", f"{COMPILE_FX}:run"]),
        ("compiling", ["torch/nn/modules/module.py:_call_impl", f"{COMPILE_FX}:compile_fx"]),
    ],
)
def test_a_wrapper_does_not_decide_the_activity(activity, frames):
    stack = [MAIN, *(library(*each.split(":")) for each in frames)]
    assert read_stack(stack, "running").activity == activity


def test_the_users_function_under_a_trackers_agent_is_not_logging():
    stack = [library("wandb/agents/pyagent.py", "_run_job"), own("train", 9)]
    assert read_stack(stack, "running")[:3] == (stack[1], None, "cpu_code")


def test_a_launcher_does_not_hide_an_installed_trainer():
    mine = [library("hydra/main.py", "run"), library("mylab/loop.py", "fit")]
    assert read_stack([MAIN, *mine, library("numpy/lib/x.py", "pad")]).frame == mine[1]
    helper = [library("transformers/trainer.py", "train"), library("filelock/api.py", "acquire")]
    assert read_stack([MAIN, *helper]).frame == MAIN
    # A function of the user's own, or an import, is no launcher.
    assert read_stack([MAIN, own("train", 9), mine[1]]).frame == own("train", 9)
    importing = [*stacks.IMPORT[:2], library("mylab/__init__.py", "<module>")]
    assert read_stack(importing).frame == stacks.IMPORT[0]
