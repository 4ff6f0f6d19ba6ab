# Settings for train_and_serve.py. Paths are relative to the working directory.
run: first-try # names the log folder and the Hub branch
model: HuggingFaceTB/SmolLM2-135M-Instruct # a Llama: a Hub id or a folder
text: docs/sync.md
out: runs
publish: null # a Hub repository, such as acme/tuned

address: tcp://127.0.0.1:29600 # where the first trainer listens for both jobs
trainers: 2 # FSDP2 ranks
servers: 3 # tensor-parallel ranks; SmolLM2's 9 heads need 3
seed: 0

steps: 6
warmup_steps: 2
learning_rate: 1.0e-4
weight_decay: 0.01
batch_size: 2
sequence_length: 64
prompt: weightlib is
