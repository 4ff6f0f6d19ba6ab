"""Tells a causal language model from the same decoder under another head, or under none."""

import re

from weightlib.checkpoint import ModelConfig

_CAUSAL = re.compile(r".*(ForCausalLM|ForConditionalGeneration)|(?!.*(For|DoubleHeads)).*")
_OTHER_TASK = re.compile(r".*For(?=[A-Z])(?!.*(LM|Generation|PreTraining)).*")
#: What trainers call the heads that they put on a model, while its config goes on naming a causal one.
TASK_HEAD = re.compile(
    r"(score|scores|classifier|qa_outputs|pooler|dense|linear|projector|custom_text_proj|(?!lm_head)\w+_heads?)\."
)
#: What the names of towers have in them.
OTHER_MODALITY = re.compile(r"vision|visual|image|video|audio|speech|multi_?modal|(^|[._])(vit|vpm|mm)([._]|$)")
_SCORES = re.compile(r"Reward|Critic|Value|Scor|Rank|Rerank|Classif|Embed")


def is_causal(config: ModelConfig) -> bool:
    """Whether the config names no class but a causal language model, or its base."""
    return all(map(_CAUSAL.fullmatch, config.architectures or ()))


def announces_other_heads(config: ModelConfig) -> bool:
    """Whether it names a class whose heads may have any name, such as `LlamaForScore` or `LlamaRewardModel`."""
    return not is_causal(config) or any(map(_SCORES.search, config.architectures or ()))


def is_for_another_task(config: ModelConfig) -> bool:
    """Whether it names a class that predicts no tokens, such as a classifier or a reward model."""
    return bool(config.architectures) and all(map(_OTHER_TASK.fullmatch, config.architectures or ()))


def is_base_model(config: ModelConfig) -> bool:
    names = config.architectures or ()
    return bool(names) and all(name.endswith("Model") and "LMHead" not in name for name in names)
