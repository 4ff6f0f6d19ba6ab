"""Train a Llama with Lightning Fabric and FSDP2, and sync every step into a tensor-parallel server.

    python docs/examples/train_and_serve.py docs/examples/train_and_serve.yaml

The trainers and the servers are separate jobs, each with its own default group. `connect` joins them.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import yaml
from generate.llama import ShardedLlama
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger
from pydantic import BaseModel
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import weightlib as wl
from weightlib.tools import publish


class Settings(BaseModel, extra="forbid"):
    run: str
    model: str
    text: Path
    out: Path
    publish: str | None = None
    address: str
    trainers: int = 2
    servers: int = 2
    seed: int = 0
    steps: int
    warmup_steps: int
    learning_rate: float
    weight_decay: float = 0.0
    batch_size: int
    sequence_length: int
    prompt: str

    @property
    def checkpoint(self) -> Path:
        return self.out / self.run / "checkpoint"

    def connect(self, rank: int) -> dist.ProcessGroup:
        return wl.connect(self.address, rank=rank, world_size=self.trainers + self.servers)


def train(fabric: Fabric, settings: Settings) -> None:
    config = transformers.AutoConfig.from_pretrained(settings.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    with fabric.init_module(empty_init=True):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (settings.trainers,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    wl.load_into(model, settings.model)  # Each rank reads only its shards.

    both_jobs = settings.connect(fabric.global_rank)
    sender = wl.Sender(model, both_jobs, delta=True)
    sender.send()  # The servers start from this, and read no weights from storage.

    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, settings.warmup_steps, settings.steps)
    tokens = torch.tensor(tokenizer.encode(settings.text.read_text(), verbose=False))
    windows = tokens.unfold(0, settings.sequence_length, 1)
    fabric.seed_everything(settings.seed + fabric.global_rank, verbose=False)
    for step in range(settings.steps):
        batch = windows[torch.randint(len(windows), (settings.batch_size,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        sender.send()

        metrics = {"loss": fabric.all_reduce(loss.detach()).item(), "learning_rate": schedule.get_last_lr()[0]}
        fabric.log_dict(metrics | {"bytes_sent": sender.bytes_sent}, step)
        fabric.print(f"step {step}: loss {metrics['loss']:.3f}", flush=True)
        schedule.step()
    fabric.logger.finalize("success")

    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if fabric.is_global_zero:
        model.save_pretrained(settings.checkpoint, state_dict=state)
        tokenizer.save_pretrained(settings.checkpoint)
    dist.all_reduce(torch.zeros(1), group=both_jobs)  # The servers wait for the files.


def serve(rank: int, settings: Settings, rendezvous: str) -> None:
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=settings.servers)
    config = transformers.AutoConfig.from_pretrained(settings.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    prompt = torch.tensor(tokenizer.encode(settings.prompt))
    logger = CSVLogger(settings.out / settings.run, name="server", flush_logs_every_n_steps=1)

    both_jobs = settings.connect(settings.trainers + rank)
    receiver = wl.Receiver(both_jobs)
    served = wl.load(receiver, tp_size=settings.servers, tp_rank=rank, layout="fused")
    server = ShardedLlama(served, config, LlamaRotaryEmbedding(config), ACT2FN[config.hidden_act])
    for step in range(settings.steps):
        update = served.stage(receiver)  # A real server would go on answering meanwhile, in another thread.
        update.commit()
        token = server.next_token(prompt).item()
        if rank == 0:
            logger.log_metrics({"served_token": token, "bytes_received": served.stats.bytes_received}, step)
            print(f"step {step}: the server continues {tokenizer.decode(token)!r}", flush=True)

    dist.all_reduce(torch.zeros(1), group=both_jobs)
    torch.testing.assert_close(dict(wl.load(settings.checkpoint, served.config)), dict(served), rtol=0, atol=0)
    dist.destroy_process_group()


def main(fabric: Fabric, settings: Settings) -> None:
    if not fabric.is_global_zero:
        train(fabric, settings)
        return
    with tempfile.TemporaryDirectory() as folder:
        # On a cluster, the servers' own launcher would start these.
        arguments = (settings, f"file://{folder}/servers")
        servers = torch.multiprocessing.spawn(serve, arguments, settings.servers, join=False, daemon=True)
        train(fabric, settings)
        while not servers.join():
            pass
    print(f"saved {settings.checkpoint}, which holds exactly what was being served")
    if settings.publish:
        publish(settings.checkpoint, settings.publish, branch=settings.run)
        print(f"published: wl.load({settings.publish!r}, revision={settings.run!r})")


if __name__ == "__main__":
    settings = Settings(**yaml.safe_load(Path(sys.argv[1]).read_text()))
    logger = CSVLogger(settings.out, name=settings.run, flush_logs_every_n_steps=1)
    Fabric(accelerator="cpu", strategy="ddp", devices=settings.trainers, loggers=logger).launch(main, settings)
