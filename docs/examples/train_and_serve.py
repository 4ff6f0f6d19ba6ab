"""Train a Llama with Lightning Fabric, and push every step into a live tensor-parallel copy.

    python docs/examples/train_and_serve.py docs/examples/train_and_serve.yaml

As in most RL systems, each process holds both a replica that trains and one rank of the copy that serves.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import yaml
from generate.llama import ShardedLlama
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger
from pydantic import BaseModel

import weightlib as wl
from weightlib.tools import publish


class Settings(BaseModel, extra="forbid"):
    run: str
    model: str
    text: Path
    out: Path
    publish: str | None = None
    ranks: int = 2
    seed: int = 0
    steps: int
    warmup_steps: int
    learning_rate: float
    weight_decay: float = 0.0
    batch_size: int
    sequence_length: int
    prompt: str


def main(fabric: Fabric, settings: Settings) -> None:
    group = dist.group.WORLD
    config = transformers.AutoConfig.from_pretrained(settings.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)

    # The replicas read the checkpoint once between them.
    with fabric.init_module(empty_init=True):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    wl.load_into(model, settings.model, group=group)

    share = wl.LoadConfig(tp_size=fabric.world_size, tp_rank=fabric.global_rank, layout="fused", dtype="float32")
    served = wl.load(settings.model, share, group=group)
    server = ShardedLlama(served, config, model.model.rotary_emb, model.model.layers[0].mlp.act_fn)
    prompt = torch.tensor(tokenizer.encode(settings.prompt))

    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, settings.warmup_steps, settings.steps)
    trainer, optimizer = fabric.setup(model, optimizer)

    tokens = torch.tensor(tokenizer.encode(settings.text.read_text(), verbose=False))
    windows = tokens.unfold(0, settings.sequence_length, 1)
    fabric.seed_everything(settings.seed + fabric.global_rank, verbose=False)
    for step in range(settings.steps):
        batch = windows[torch.randint(len(windows), (settings.batch_size,))]
        loss = trainer(batch, labels=batch).loss
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

        # Each rank cuts its share from the trainer's memory, into the tensors that the server already holds.
        served.reload(model.state_dict(), group=group)
        with torch.no_grad():
            token = server.next_token(prompt).item()

        metrics = {
            "loss": fabric.all_reduce(loss.detach()).item(),
            "learning_rate": schedule.get_last_lr()[0],
            "reload_seconds": served.stats.seconds,
            "served_token": token,
        }
        fabric.log_dict(metrics, step)
        fabric.print(f"step {step}: loss {metrics['loss']:.3f}, the server continues {tokenizer.decode(token)!r}")
        schedule.step()
    fabric.logger.finalize("success")

    folder = settings.out / settings.run / "checkpoint"
    if fabric.is_global_zero:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    fabric.barrier()
    saved = wl.load(folder, share, group=group)
    torch.testing.assert_close(dict(saved), dict(served), rtol=0, atol=0)
    fabric.print(f"saved {folder}, which holds exactly what is being served")

    if settings.publish and fabric.is_global_zero:
        publish(folder, settings.publish, branch=settings.run)
        print(f"published: wl.load({settings.publish!r}, revision={settings.run!r})")


if __name__ == "__main__":
    settings = Settings(**yaml.safe_load(Path(sys.argv[1]).read_text()))
    logger = CSVLogger(settings.out, name=settings.run, flush_logs_every_n_steps=1)
    Fabric(accelerator="cpu", strategy="ddp", devices=settings.ranks, loggers=logger).launch(main, settings)
