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
qwen2:
  attention_out_bias: false
  fold_query_scale: false
gemma3:
  attention_pattern: LLLLLG
  use_qk_norm: true
  local_rope_scaling: false
gemma4:
  attention_pattern: LLLLLG
  use_qk_norm: true
  use_v_norm: true
  query_pre_attn_scalar: 1
  rope_type: proportional
  local_rope_scaling: false
  use_layer_scalar: true
  router_type: normed
  moe_beside_mlp: true
gpt_oss:
  attention_pattern: LG
  fold_query_scale: false
  routed_bias_form: logits
  swiglu_alpha: 1.702
  swiglu_offset: 1
llama4:
  fold_query_scale: false
  qk_norm_scope: rotated
  rope_pair_layout: neighbours
  routed_score_func: sigmoid
  norm_topk_prob: false
  routed_weights_on_input: true
deepseek:
  attention_type: mla
  fold_query_scale: false
  rope_pair_layout: neighbours
  routed_score_func: sigmoid
  routed_bias: true
glm5:
  attention_type: mla
  fold_query_scale: false
  rope_pair_layout: neighbours
  routed_score_func: sigmoid
  routed_bias: true
  use_indexer: true
  indexer_rope_interleave: true
qwen3_next:
  attention_pattern: KKKG
  delta_type: gdn
  norm_gain_offset: 1
  use_qk_norm: true
  use_attention_gate: true
  shared_experts: 1
  shared_expert_gate: true
deepseek4:
  attention_type: compressed
  base_num_kv_heads: 1
  attention_sink: true
  use_indexer: true
  fold_query_scale: false
  rope_pair_layout: neighbours
  local_rope_scaling: false
  mhc_expansion_rate: 4
  routed_score_func: sqrtsoftplus
  routed_bias: true
qwen3_5:
  attention_pattern: KKKG
  delta_type: gdn
  norm_gain_offset: 1
  use_qk_norm: true
  use_attention_gate: true
  shared_experts: 1
  shared_expert_gate: true
qwen3_8_flash_next:
  attention_pattern: KKKG
  delta_type: gdn
  gdn_output_gate_activation: sigmoid
  norm_gain_offset: 1
  use_pre_norm: false
  use_final_norm: false
  normalize_embedding_logits: false
  use_qk_norm: true
  use_attention_gate: true
  hc_count: 4
  index_select_budget: 2048
  shared_experts: 1
  shared_expert_gate: true
kimi_linear:
  attention_pattern: KKKG
  attention_type: mla
  rope_type: nope
  fold_query_scale: false
  kda_allow_negative_eigenvalues: false
  kda_gate_bias: false
  routed_score_func: sigmoid
  routed_bias: true
# MaxText has none of these, so they are what the family's Hugging Face class does.
smollm3:
  fold_query_scale: false
  nope_layer_interval: 4
granite:
  fold_query_scale: false
  normalize_embedding_logits: false
phi3:
  fold_query_scale: false
ministral3:
  fold_query_scale: false
minimax_m2:
  use_qk_norm: true
  qk_norm_scope: projection
  routed_score_func: sigmoid
  routed_bias: true
glm4_moe_lite:
  attention_type: mla
  fold_query_scale: false
  rope_pair_layout: neighbours
  routed_score_func: sigmoid
  routed_bias: true
olmoe:
  use_qk_norm: true
  qk_norm_scope: projection
  norm_topk_prob: false
glm4_moe:
  fold_query_scale: false
  attention_out_bias: false
  partial_rotary_factor: 0.5
  routed_score_func: sigmoid
  routed_bias: true
afmoe:
  attention_pattern: LLLG
  nope_layer_interval: 4
  use_qk_norm: true
  use_attention_gate: true
  use_post_attn_norm: true
  use_post_ffw_norm: true
  routed_score_func: sigmoid
  routed_bias: true
olmo_hybrid:
  attention_pattern: KKKG
  use_pre_norm: false
  use_post_attn_norm: true
  use_post_ffw_norm: true
  use_qk_norm: true
  qk_norm_scope: projection
  delta_type: gdn
  delta_pre_norm: true
  gdn_allow_negative_eigenvalues: true
  gdn_norm_epsilon: 1.0e-5
  gdn_initial_steps: [0.001, 0.1]
nemotron_h:
  attention_pattern: M-M-M-G-
  feed_forward_pattern: -D
  rope_type: nope
  fold_query_scale: false
  mlp_activations: [relu2]
  shared_experts: 1
  routed_score_func: sigmoid
  routed_bias: true
  routed_mlp_bias: false
granite_hybrid:
  attention_pattern: MMMMMGMMMM
  rope_type: nope
  fold_query_scale: false
  normalize_embedding_logits: false
  shared_experts: 1
