"""One rank of the demo. launch.py starts these under torchrun."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from llama import ShardedLlama
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from weightlib import load

model, new_tokens, device = sys.argv[1], int(sys.argv[2]), sys.argv[3]
torch.set_grad_enabled(False)
transformers.logging.disable_progress_bar()
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())

# float32, since in bfloat16 the order of the ranks' sums can change a close choice between two tokens.
options = {"layout": "fused", "dtype": "float32", "dequantize": True, "progress": False}
weights = load(model, tp_size=size, tp_rank=rank, device=device, **options)
place = f" on {torch.cuda.get_device_name()}" if device == "cuda" else ""

all_stats = [None] * size
dist.all_gather_object(all_stats, weights.stats)
for number, stats in enumerate(all_stats if rank == 0 else []):
    read, kept = stats.bytes_read / 2**20, stats.bytes_kept / 2**20
    print(
        f"rank {number}: read {read:.1f} MiB, kept {kept:.1f} MiB as float32{place}, {stats.seconds:.2f} s", flush=True
    )

config = transformers.AutoConfig.from_pretrained(model)
has_tokenizer = not Path(model).is_dir() or any(Path(model).glob("tokenizer*"))
tokenizer = transformers.AutoTokenizer.from_pretrained(model) if has_tokenizer else None
prompt = torch.tensor(tokenizer.encode("The capital of France is") if tokenizer else [1, 2, 3, 4])


def greedy(next_token):
    tokens = prompt
    for _ in range(new_tokens):
        tokens = torch.cat([tokens, next_token(tokens)[None]])
        if tokenizer and tokens[-1] == tokenizer.eos_token_id:
            break
    return tokens.tolist()


tokens = greedy(ShardedLlama(weights, config, LlamaRotaryEmbedding(config), ACT2FN[config.hidden_act]).next_token)
dist.destroy_process_group()

if rank == 0:
    print(tokenizer.decode(tokens, skip_special_tokens=True) if tokenizer else f"token ids: {tokens}", flush=True)
    del weights
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = greedy(lambda so_far: reference(so_far[None]).logits[0, -1].argmax())
    if tokens != expected:
        sys.exit(f"transformers chose other tokens: {expected}")
    print("These are the same greedy tokens as transformers chooses.")
