# The defaults that `balancing_recipe` sets: how each publisher balances its experts. A value that you give wins.
# A preset's loss is taken over single sequences, so it fits any mesh and any accumulation.
none: {}
# The DeepSeek-V3 report (arXiv 2412.19437). The GLM-4.5 report (arXiv 2508.06471) has the same values.
deepseek_v3:
  routed_bias_update_rate: 0.001
  load_balance_loss_weight: 0.0001
  load_balance_form: deepseek
# aux_loss_alpha and seq_aux in the config.json of Kimi K2.5, which is built on K2. The bias's rate is our choice.
kimi_k2:
  routed_bias_update_rate: 0.001
  load_balance_loss_weight: 0.001
  load_balance_form: deepseek
# Trinity Large's values, from an account of its report (arXiv 2602.17004). Its bias update, SMEBU, also has a soft
# clamp and momentum. The update here is DeepSeek's, by the sign.
trinity:
  routed_bias_update_rate: 0.0005
  load_balance_loss_weight: 0.0001
  load_balance_form: deepseek
# router_aux_loss_coef in the config.json of Qwen3 and of Mixtral 8x22B. Qwen3's report takes it over the global batch.
switch:
  load_balance_loss_weight: 0.001
  load_balance_form: switch
# router_aux_loss_coef in its config.json.
mixtral_8x7b:
  load_balance_loss_weight: 0.02
  load_balance_form: switch
# OLMo-core's recipe for OLMo 3.5. Its own groups are of 256 sequences, which runs/olmo35-tiny-hero.yml sets.
olmo35:
  load_balance_loss_weight: 0.01
  load_balance_form: olmo_global
  load_balance_group_seqs: 1
# For a config.json with output_router_logits=true, which also gives the weight.
huggingface:
  load_balance_loss_weight: 0.001
  load_balance_form: huggingface
