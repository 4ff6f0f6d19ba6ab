"""Bounds on what a file may claim. Each is far above real use; docs/errors.md lists them."""

#: A safetensors header (the format's own limit), a JSON file, or the pickled part of a PyTorch file.
MAX_HEADER_BYTES = 100_000_000
MAX_JSON_DEPTH = 64
#: Objects and arrays in one document, and values in all. They bound the memory that parsing takes,
#: and allow 300,000 tensors in one file.
MAX_JSON_CONTAINERS = 1_000_000
MAX_JSON_VALUES = 1_500_000
#: A tensor takes about 30.
MAX_PICKLE_STEPS = 3_000_000
#: The index of a torch.distributed.checkpoint folder. A chunk, of the model or of its optimizer, takes about 70 steps.
MAX_DCP_INDEX_BYTES = 300_000_000
MAX_DCP_INDEX_STEPS = 80_000_000
#: The records in a zip archive's directory, and the tensors in a pickle, which may share one description.
MAX_PICKLED_TENSORS = 200_000
MAX_TENSORS = 1_000_000
MAX_FILES = 100_000
MAX_AXES = 64
MAX_PATTERN_LENGTH = 100_000
MAX_PATTERN_SECONDS = 1.0

#: The largest value of each `ModelConfig` size.
MAX_SIZES = {
    "hidden_size": 2**22,
    "num_hidden_layers": 2**12,
    "num_attention_heads": 2**14,
    "num_key_value_heads": 2**14,
    "head_dim": 2**22,
    "intermediate_size": 2**24,
    "vocab_size": 2**28,
    "num_experts": 2**16,
}
#: Any other size that a family reads from a config.
MAX_OTHER_SIZE = 2**24
