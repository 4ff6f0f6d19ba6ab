"""BERT and its kin, with the heads that make them embedders, rerankers and classifiers."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from weightlib import WeightModule
from weightlib.models.blocks import MLP, linear
from weightlib.models.rows import TIED, flag_of, size_of
from weightlib.models.task_rows import TaskRow, optional_modules
from weightlib.splits import Fused


class Bert(TaskRow):
    model_types: ClassVar[tuple[str, ...]] = (
        *("bert", "bert-generation", "camembert", "data2vec-text", "electra", "ernie", "roberta", "xlm-roberta"),
    )
    roots: ClassVar[tuple[str, ...]] = ("bert.", "roberta.", "data2vec_text.", "electra.", "ernie.", "")
    layer_prefix = "encoder.layer."
    stored_head: tuple[str, ...] = (
        "lm_head.decoder.weight",
        "cls.predictions.decoder.weight",
        "generator_lm_head.weight",
    )
    stored_names = {
        "model": "bert",
        "layers": "encoder.layer",
        "embed_tokens": "embeddings.word_embeddings",
        "embed_positions": "embeddings.position_embeddings",
        "embed_token_types": "embeddings.token_type_embeddings",
        "embed_norm": "embeddings.LayerNorm",
        "self_attn.q_proj": "attention.self.query",
        "self_attn.k_proj": "attention.self.key",
        "self_attn.v_proj": "attention.self.value",
        "self_attn.o_proj": "attention.output.dense",
        "attn_norm": "attention.output.LayerNorm",
        "mlp.up_proj": "intermediate.dense",
        "mlp.down_proj": "output.dense",
        "mlp_norm": "output.LayerNorm",
        "lm_head.dense": "lm_head.dense|cls.predictions.transform.dense|generator_predictions.dense",
        "lm_head.norm": "lm_head.layer_norm|cls.predictions.transform.LayerNorm|generator_predictions.LayerNorm",
        "lm_head.bias": "lm_head.bias|cls.predictions.bias|generator_lm_head.bias",
        "lm_head.decoder.bias": "lm_head.decoder.bias|cls.predictions.decoder.bias",
        # The first releases have TensorFlow's names for the parameters of norms.
        "weight": "weight|gamma",
        "bias": "bias|beta",
    }
    input_extras = {
        "model.embed_positions.weight": ["max_position_embeddings", "embedded"],
        "model.embed_token_types.weight?": [None, "embedded"],
        **optional_modules("model.embeddings_project"),
        "model.embeddings.task_type_embeddings.weight?": [None, "embedded"],
    }
    output_extras = {
        **optional_modules("model.pooler.dense", "pre_classifier", "cls.seq_relationship", "lm_head.dense"),
        **optional_modules("discriminator_predictions.dense", "discriminator_predictions.dense_prediction"),
        **optional_modules("lm_head.norm", ndim=1),
        "lm_head.bias?": ["vocab"],
        "lm_head.decoder.bias?": ["vocab"],
    }
    has_embed_norm, has_final_norm = True, False


class BigBird(Bert):
    model_types = ("big_bird",)
    defaults = TIED | {"use_bias": True}
    stored_names = {**Bert.stored_names, "pooler.dense": "pooler"}
    qkv_bias = flag_of("use_bias")


class MegatronBert(Bert):
    """Its norms act before their blocks."""

    model_types = ("megatron-bert", "xlm-roberta-xl")
    stored_names = {
        **Bert.stored_names,
        "attn_norm": "attention.ln|attention.self_attn_layer_norm",
        "mlp_norm": "ln|LayerNorm",
        "model.norm": "bert.encoder.ln|bert.encoder.LayerNorm",
    }
    has_embed_norm, has_final_norm = False, True


class DistilBert(Bert):
    model_types = ("distilbert",)
    roots, layer_prefix = ("distilbert.", ""), "transformer.layer."
    stored_head = ("vocab_projector.weight",)
    stored_names = {
        **Bert.stored_names,
        "model": "distilbert",
        **{f"self_attn.{part[0]}_proj": f"attention.{part}_lin" for part in ("q", "k", "v", "out")},
        "layers": "transformer.layer",
        "attn_norm": "sa_layer_norm",
        "mlp.up_proj": "ffn.lin1",
        "mlp.down_proj": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
        "lm_head.dense": "vocab_transform",
        "lm_head.norm": "vocab_layer_norm",
        "lm_head.bias": "vocab_projector.bias",
    }
    ffn_width = size_of("hidden_dim")


class MpNet(Bert):
    model_types = ("mpnet",)
    roots = ("mpnet.", "")
    stored_names = {
        **Bert.stored_names,
        "model": "mpnet",
        **{f"self_attn.{part}_proj": f"attention.attn.{part}" for part in "qkvo"},
        "attn_norm": "attention.LayerNorm",
        "relative_attention_bias": "encoder.relative_attention_bias",
    }
    input_extras = {**Bert.input_extras, "model.relative_attention_bias.weight": [None, "each_head"]}


class DebertaV2(Bert):
    model_types = ("deberta-v2",)
    roots = ("deberta.", "")
    stored_names = {
        **Bert.stored_names,
        "model": "deberta",
        **{f"self_attn.{part[0]}_proj": f"attention.self.{part}_proj" for part in ("query", "key", "value")},
        "model.pooler": "pooler",
    }
    input_extras = {
        **optional_modules("model.embed_positions", "model.embed_token_types", "model.encoder.rel_embeddings"),
        **optional_modules("model.encoder.LayerNorm", ndim=1),
    }


class Gte(Bert):
    """Its positions are rotary, and its FFN is stored as [up; gate]."""

    model_types = ("gte",)
    roots = ("gte.", "new.", "")
    stored_names = {
        **Bert.stored_names,
        "model": "gte",
        "self_attn.qkv_proj": "attention.qkv_proj",
        "self_attn.o_proj": "attention.o_proj",
        "attn_norm": "attn_ln",
        "gate_up_proj": "up_gate_proj",
        "mlp.down_proj": "mlp.down_proj",
        "mlp_norm": "mlp_ln",
        "lm_head.norm": "lm_head.norm",
    }
    stored_fused = ("qkv_proj",)
    input_extras = {"model.embed_token_types.weight?": [None, "embedded"]}

    def feed_forward(self, index: int) -> Iterable[WeightModule]:
        yield linear(f"{MLP}.gate_up_proj", Fused(up=self.ffn, gate=self.ffn).fused_as("gate", "up"), self.hidden)
        yield linear(f"{MLP}.down_proj", self.hidden, self.ffn, bias=True)


class NomicBert(Bert):
    model_types = ("nomic_bert",)
    roots, layer_prefix = ("nomic_bert.", ""), "encoder.layers."
    stored_names = {
        **Bert.stored_names,
        "model": "nomic_bert",
        "layers": "encoder.layers",
        "embed_norm": "emb_ln",
        "self_attn.qkv_proj": "attn.Wqkv",
        "self_attn.o_proj": "attn.out_proj",
        "attn_norm": "norm1",
        "mlp.gate_proj": "mlp.fc12",
        "mlp.up_proj": "mlp.fc11",
        "mlp.down_proj": "mlp.fc2",
        "mlp_norm": "norm2",
        "lm_head.norm": "cls.predictions.transform.layer_norm|cls.predictions.transform.LayerNorm",
    }
    stored_fused, input_extras = Gte.stored_fused, Gte.input_extras
    qkv_bias = o_bias = ffn_bias = False
    is_gated = True


class ModernBert(TaskRow):
    """Its norms act before their blocks, and the embedding's serves the first layer's attention."""

    model_types = ("modernbert",)
    stored_head = ("decoder.weight",)
    stored_names = {
        "embed_tokens": "embeddings.tok_embeddings",
        "embed_norm": "embeddings.norm",
        "model.norm": "model.final_norm",
        "self_attn": "attn",
        "qkv_proj": "Wqkv",
        "o_proj": "Wo",
        "gate_up_proj": "Wi",
        "down_proj": "Wo",
        "lm_head.dense": "head.dense|lm_head.dense",
        "lm_head.norm": "head.norm|lm_head.norm",
        "lm_head.bias": "decoder.bias",
    }
    stored_fused: tuple[str, ...] = ("qkv_proj", "gate_up_proj")
    output_extras = {
        **optional_modules("lm_head.dense"),
        **optional_modules("lm_head.norm", ndim=1),
        "lm_head.bias?": ["vocab"],
    }
    qkv_bias = o_bias = flag_of("attention_bias")
    ffn_bias, norm_bias = flag_of("mlp_bias"), flag_of("norm_bias")
    is_gated = has_embed_norm = True

    def norm_names(self, index: int) -> Sequence[str]:
        return self.layer_norms if index else ("mlp_norm",)


class ModernBertDecoder(ModernBert):
    model_types = ("modernbert-decoder",)
    stored_fused = ("gate_up_proj",)
