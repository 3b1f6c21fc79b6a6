"""Shrink a base model of transformers, give it random weights, and make examples for it."""

import inspect
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

MOST_PARAMETERS = 4_000_000
VOCABULARY = 64
# A setting takes the size of the first pattern that matches its name, if that makes it smaller.
# Windows and chunks are shorter than the examples, so that they have an effect.
SIZES = {
    r"(.*_)?vocab_size(_.*)?|num_hash_buckets": VOCABULARY,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|n_group|zero_expert_num": 2,
    r"topk_group|first_k_dense_replace|n_shared_experts|o_groups|n_groups|mamba_n_groups": 1,
    r".*experts": 4,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"(.*_)?(heads|n_head)|num_query_groups": 4,
    r"qk_head_dim": 16,
    r".*head_?(dim|size)|d_kv|d_head|dim_head|mamba_d_head|kv_channels|rotary_dim": 8,
    r"(?!num_feat_extract)(.*_)?(layers?|depth)|num_blocks|num_layers_per_stack": 2,
    r".*(sliding_window|sliding_window_size|chunk_size|chunk_length|block_size)": 4,
    r"attention_window(_size)?|local_attention|local_radius|index_topk|num_global_tokens": 4,
    r".*(state_size|d_state|_rank|_lowrank)": 8,
    r"mamba_d_ssm": 64,
    r".*(hidden|intermediate|embedding|ffn|projection|bottleneck|forward)_(size|dim)(_.*)?": 32,
    r"d_model|n_embd|d_ff|dff|dim|dim_ff|d_inner|emb_dim|.*embed(_proj)?_dim|lru_width": 32,
    r".*linear_units|upsample_initial_channel": 32,
    r".*max_.*position.*|n_positions|n_ctx": 128,
}
# These have a size for each stage.
STAGES = {"conv_dim": 8, "depths": 2, "hidden_sizes": 32, "num_heads": 2, "num_attention_heads": 2}
# Some configurations leave these to the checkpoint.
UNSET = {"head_dim": 8, "num_key_value_heads": 4, "vocab_size": VOCABULARY}
UNSET |= {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
# What the patterns get wrong.
SETTINGS = {
    "bailing_hybrid": {"n_group": 2, "num_group": 2},
    "bamba": {"attn_layer_indices": [1]},
    "bit": {"num_groups": 2},
    "esm": {"pad_token_id": 0, "mask_token_id": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm5_next_text": {"index_kpool": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"use_cache": False},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 16},
    "neomme": {"head_dim": 16},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [16, 16], "hash_seed": 0, "num_buckets": 2},
    "donut-swin": {"window_size": 2},
    "swin": {"window_size": 2},
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 64, "embedding_dim": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "attention_hidden_size": 64},
}
for _name in "cosmos3_edge glm4v glm_image glm_ocr hy_v4_vl qwen2_5_vl qwen2_vl".split():  # noqa: SIM905
    SETTINGS[f"{_name}_text"] = {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
INPUTS = {"input_ids": "text", "pixel_values": "images", "input_values": "audio"}


def class_of(name):
    names = MODEL_MAPPING_NAMES[name]
    return getattr(transformers, names if isinstance(names, str) else names[0], None)


def kind_of(name):
    """What the model reads first: text, images or audio. None for anything else."""
    cls = class_of(name)
    if cls is None or not issubclass(cls, torch.nn.Module):  # It needs another package.
        return None
    taken = list(inspect.signature(cls.forward).parameters)
    return INPUTS.get(taken[1]) if len(taken) > 1 else None


def _shrunk(config):
    settings, given = {}, config.to_dict()
    for key, value in given.items():
        if key in config.sub_configs and value is not None:
            settings[key] = _shrunk(getattr(config, key))
        elif value is None and key in UNSET:
            settings[key] = UNSET[key]
        elif key in STAGES and isinstance(value, (list, tuple)):
            settings[key] = [min(each, STAGES[key]) for each in value]
        elif type(value) is not int:
            continue
        elif key.endswith("token_id") and value >= 3:
            settings[key] = 0 if "pad" in key else 2
        elif size := next((SIZES[each] for each in SIZES if re.fullmatch(each, key)), None):
            settings[key] = min(value, size)
    kinds = list(dict.fromkeys(given.get("layer_types") or ()))
    if len(kinds) > 1 and "num_hidden_layers" in settings:  # One layer of each kind.
        settings |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    return type(config)(**settings | SETTINGS.get(config.model_type, {}))


def tiny_model(name):
    cls, config = class_of(name), _shrunk(transformers.CONFIG_MAPPING[name]())
    with torch.device("meta"):
        count = sum(p.numel() for p in cls(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    model = cls(config).eval()
    with torch.no_grad():
        for p in model.parameters():  # Small or zero weights would hide a wrong mask.
            if p.is_floating_point():
                p.add_(torch.randn_like(p), alpha=0.1)
    return model


def example_sets(kind):
    """Lists of examples of uneven size. Some models take only the later, tamer ones."""
    torch.manual_seed(0)
    if kind == "text":
        for lengths in (5, 1, 12, 9), (5, 8, 12, 9), (8, 16, 12, 20):
            yield [torch.randint(3, VOCABULARY, (1, n)) for n in lengths]
    elif kind == "images":
        for sizes in [(40, 33), (32, 64), (50, 47)], [(64, 32), (32, 96), (64, 64)]:
            yield [torch.randn(1, 3, *size) for size in sizes]
    else:
        for channels in (), (1,):
            yield [torch.randn(1, *channels, n) for n in (1600, 900, 2500)]
