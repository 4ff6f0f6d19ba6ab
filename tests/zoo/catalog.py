"""Which model types the zoo holds."""

from transformers.models.auto import modeling_auto


def words(text):
    return text.split()


CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

#: Their default configs do not shrink to a tiny model, or need a library that the tests do not install.
NOT_BUILT = words("""
    apertus1p5 deepseek_vl_hybrid dots3_note emu3 evolla fast_vlm gemma3n gemma4_assistant granite4_vision janus
    kolibri1_1 musicgen musicgen_melody perception_lm pp_formulanet
""")
TYPES = sorted({*CAUSAL, *MULTIMODAL} - {*NOT_BUILT})

#: Encoders and encoder-decoder models, each with a task. They are not in the counts.
OTHERS = words("""
    bart:Seq2SeqLM bart:SequenceClassification bert:base bert:PreTraining bert:SequenceClassification
    deberta-v2:SequenceClassification distilbert:MaskedLM distilbert:QuestionAnswering electra:PreTraining
    gte:SequenceClassification m2m_100:Seq2SeqLM marian:Seq2SeqLM mbart:Seq2SeqLM modernbert:MaskedLM
    modernbert:SequenceClassification mpnet:base mt5:Seq2SeqLM nomic_bert:base t5:Seq2SeqLM t5:TextEncoding
    umt5:Seq2SeqLM whisper:SpeechSeq2Seq xlm-roberta:SequenceClassification xlm-roberta:TokenClassification
""")

#: Those that vLLM serves.
IN_VLLM = words("""
    afmoe apertus arcee aria axk1 beam blip-2 bloom cohere cohere2 cohere2_moe cohere2_vision cohere_compass
    cosmos3_edge cwm deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffusion_gemma dory dots3_note_text ernie4_5
    ernie4_5_moe ernie4_5_vl_moe exaone exaone4 exaone4_5 exaone_moe falcon falcon_h1 flex_olmo flint gemma gemma2
    gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified glm glm4 glm4_moe glm4_moe_lite glm4v
    glm4v_moe glm5_next glm_moe_dsa glm_ocr gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_docling
    granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared hrm_text hunyuan_v1_dense hunyuan_v1_moe
    hunyuan_vl hy_v3 hy_v4 hy_v4_vl hyperclovax idefics3 inkling2 inkling2_loop inkling_mm_model inkling_text
    internlm3 internvl iquestcoder jais2 kimi_k25 kimi_linear kolibri1 laguna lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl
    lighton_ocr llama llama4 llama4_text llava llava_next llava_next_video llava_onevision longcat_flash mamba2
    mellum mimo_v2_flash minicpm3 minicpm5_moe minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl
    ministral3 mistral mistral3 mixtral modernbert-decoder molmo2 moss_transcribe_diarize muse_glimmer muse_spark
    nemotron nemotron_h nemotron_h_omni olmo olmo2 olmo3 olmo_hybrid olmoe opt paddleocr_vl paligemma param2moe phi
    phi3 phimoe qianfan_ocr qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4_exp
    qwen4_exp_text sarvam_mla sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm stablelm starcoder2 step3p7
    vaultgemma youtu zamba2 zaya
""")

#: The families of release 0.1.0, which refuse a tensor that they do not declare.
STRICT = words("""
    bloom deepseek_v2 deepseek_v3 falcon gemma gemma2 gemma3_text glm4_moe gpt2 gpt_neox gpt_oss llama ministral
    ministral3 mistral mixtral phi3 qwen2 qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_vl_moe_text qwen3_vl_text
""")


def auto_class(name):
    """A type that has towers is built with them."""
    if ":" in name:
        task = name.partition(":")[2]
        return getattr(modeling_auto, "AutoModel" if task == "base" else f"AutoModelFor{task}")
    return modeling_auto.AutoModelForImageTextToText if name in MULTIMODAL else modeling_auto.AutoModelForCausalLM
