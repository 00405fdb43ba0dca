# The defaults that `decoder_block` sets: what MaxText's block of that name does whatever its other keys say.
llama2: {}
mistral: {}
qwen3:
  fold_query_scale: false
gemma2:
  attention_pattern: LG
olmo3:
  attention_pattern: LLLG
  use_pre_norm: false
  use_post_attn_norm: true
  use_post_ffw_norm: true
  qk_norm_scope: projection
  local_rope_scaling: false
  fold_query_scale: false
