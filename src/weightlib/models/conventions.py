"""What transformers and PEFT do for particular models, whether or not a family is declared for them."""

import re

#: What a model's names begin with depends on the class that it was loaded as.
ROOT_MODULES = frozenset({"model", "base_model", "language_model", "transformer"})
#: The order in which transformers' expert modules register their parameters, and so PEFT wraps them.
EXPERT_PARAMETERS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
#: Models whose experts are [in, out] without saying so, which newer versions of PEFT take for [out, in].
UNMARKED_TRANSPOSED_EXPERTS = ("llama4", "llama4_text")
#: The names of embeddings and heads, whose last rows may be padding.
VOCABULARY_NAMES = re.compile(r"embed|lm_head|wte|wpe|(^|\.)output\.weight$")
#: Parameters that only training reads, and that fine-tuned checkpoints leave out: SpecAugment's mask in wav2vec 2.0.
TRAINING_ONLY = re.compile(r"(^|\.)masked_spec_embed$")


def without_old_levels(name: str) -> str:
    """transformers 5 drops this level from the towers that version 4 saved."""
    return name.replace("vision_tower.vision_model.", "vision_tower.")
