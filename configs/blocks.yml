# The defaults that `decoder_block` sets: what MaxText's block of that name does whatever its other keys say.
llama2: {}
mistral: {}
qwen3:
  fold_query_scale: false
mixtral: {}
qwen3_moe:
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
olmoe3:
  attention_pattern: KKKKKKKG
  rope_type: nope
  scale_embedding: true
  use_embedding_norm: true
  use_post_attn_norm: true
  use_post_ffw_norm: true
  use_qk_norm: true
  qk_norm_scope: head_gains
  use_attention_gate: true
  use_scalable_softmax: true
  normalization_layer_epsilon: 1.0e-6
  first_num_dense_layers: 1
  shared_experts: 1
  routed_scaling_factor: auto
  init_std: 0.02
  init_cutoff: 3
