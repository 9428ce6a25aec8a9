"""kimi-nano's sizes, as its checkpoint states them: K3.1's configuration with small numbers."""

from __future__ import annotations

from make_checkpoint import K31, SPECIAL_TOKENS, Config

WIDTH = 96
HEAD = 32  # Of KDA, the indexer and the tower.
PATCH = 14
SIDE = 2 * PATCH  # Every picture shrinks to two patches a side, which is one position.
VOCABULARY = 1536
FIRST_SPECIAL = VOCABULARY - SPECIAL_TOKENS
SPECIALS = {
    spelling: FIRST_SPECIAL + offset
    for spelling, offset in {
        "[BOS]": 0, "[EOS]": 1, "<|end_of_msg|>": 2, "<|open|>": 3, "<|close|>": 4, "<|sep|>": 5,
        "<|media_begin|>": 18, "<|media_content|>": 19, "<|media_end|>": 20, "<|media_pad|>": 21,
        "[UNK]": 254, "[PAD]": 255,
    }.items()
}  # fmt: skip
TOKEN_IDS = {
    "bos_token_id": SPECIALS["[BOS]"],
    "eos_token_id": SPECIALS["<|end_of_msg|>"],
    "pad_token_id": SPECIALS["[PAD]"],
}

TEXT: Config = K31 | TOKEN_IDS | {
    "vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 4, "attn_res_block_size": 2,
    "num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 64, "kv_lora_rank": 64,
    "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64,
    "intermediate_size": 192, "moe_intermediate_size": 32, "routed_expert_hidden_size": 32,
    "num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 4,
    "linear_attn_config": K31["linear_attn_config"] | {
        "num_heads": 3, "head_dim": HEAD, "kda_layers": [1, 3], "full_attn_layers": [2, 4]},
    "dsa_config": K31["dsa_config"] | {
        "index_num_heads": 4, "index_head_dim": HEAD, "index_topk": 256, "dsa_layers": [2, 4]},
}  # fmt: skip

VISION: Config = {
    "patch_size": PATCH, "vt_hidden_size": WIDTH, "vt_num_hidden_layers": 2, "vt_num_attention_heads": 2,
    "qkv_hidden_size": 2 * HEAD, "vt_intermediate_size": 256, "init_pos_emb_height": 2, "init_pos_emb_width": 2,
    "merge_kernel_size": [2, 2], "mm_hidden_size": WIDTH, "text_hidden_size": WIDTH, "projector_ln_eps": 1e-5,
    "norm_type": "rmsnorm", "mm_projector_type": "patchmergerv2", "merge_type": "sd2_tpool", "mlp_type": "mlp2",
    "pos_emb_type": "divided_fixed", "pos_emb_interpolation_mode": "bilinear",
    "attn_bias": False, "linear_bias": False, "patch_embed_proj_bias": False,
}  # fmt: skip

MODEL: Config = TOKEN_IDS | {
    "architectures": ["KimiK31ForConditionalGeneration"], "model_type": "kimi_k31", "dtype": "bfloat16",
    "media_placeholder_token_id": SPECIALS["<|media_pad|>"], "tie_word_embeddings": False,
    "text_config": TEXT, "vision_config": VISION,
}  # fmt: skip

PREPROCESSOR: Config = {
    "media_proc_cfg": {
        "patch_size": PATCH, "merge_kernel_size": 2, "in_patch_limit": 65536,
        "patch_limit_on_one_side": SIDE // PATCH, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
        "transparent_bg_config": {"pattern": "white"}, "transparent_bg_fill_stage": "after_resize",
    }
}  # fmt: skip
