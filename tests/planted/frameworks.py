"""One model, trained by Hugging Face's Trainer, by Lightning or by a plain loop.

Slow decoding and slow saving can be planted. It ends by printing, as JSON, what each cost.
"""

import argparse
import json
import os
import time
from collections import Counter

import torch
from data import decode
from device import open_gpu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("framework", choices=["trainer", "lightning", "plain"])
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--step-s", type=float, default=0.4)
parser.add_argument("--decode-s", type=float, default=0)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--save-s", type=float, default=0)
parser.add_argument("--save-steps", type=int, default=50)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()
account = Counter()


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return options.steps

    def __getitem__(self, index):
        began = time.monotonic()
        decode(options.decode_s)
        account["loading_data"] += time.monotonic() - began
        return {"x": torch.ones(4), "labels": torch.ones(1)}


class SlowToPickle:
    """Stands in for a busy file server."""

    def __reduce__(self):
        time.sleep(options.save_s)
        account["saving_checkpoint"] += options.save_s
        return int, ()


class Optimizer(torch.optim.SGD):
    def state_dict(self):
        return {**super().state_dict(), "slow": SlowToPickle()}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        gpu.compute(x, options.step_s)
        account["steps"] += 1
        return {"loss": (self.layer(x) - labels).square().mean()}


def loader():
    return torch.utils.data.DataLoader(Images(), num_workers=options.workers)


def with_trainer():
    import transformers

    arguments = transformers.TrainingArguments(
        "out",
        max_steps=options.steps,
        per_device_train_batch_size=1,
        dataloader_num_workers=options.workers,
        save_strategy="steps",
        save_steps=options.save_steps,
        report_to=[],
        use_cpu=True,
    )
    optimizers = (Optimizer(model.parameters()), None)
    trainer = transformers.Trainer(model, arguments, train_dataset=Images(), optimizers=optimizers)
    trainer.train(resume_from_checkpoint=options.resume or None)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return Optimizer(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        "out", "model", every_n_train_steps=options.save_steps, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=options.steps, callbacks=[saving], logger=False
    )
    trainer.fit(Module(), loader(), ckpt_path="out/model.ckpt" if options.resume else None)


def with_plain():
    optimizer, done = Optimizer(model.parameters()), 0
    if options.resume:
        done, weights, _ = torch.load("model.pt", weights_only=False)
        model.load_state_dict(weights)
    for step, batch in zip(range(done + 1, options.steps + 1), loader(), strict=False):
        model(**batch)["loss"].backward()
        optimizer.step()
        if step % options.save_steps == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), "model.pt")


torch.set_num_threads(1)
torch.serialization.add_safe_globals([int])
gpu, model = open_gpu(0), Model()
globals()[f"with_{options.framework}"]()
print("\n" + json.dumps({**account, "waited_s": gpu.waited_s()}), flush=True)
os._exit(0)
