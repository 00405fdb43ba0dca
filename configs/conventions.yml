# The defaults that `conventions` sets. Each is an ordinary key of base.yml, and a value that you give wins.
maxtext: {}
olmo_core:
  lr_schedule_form: olmo_core
  lr_schedule_first_step: 1
  gradient_clipping_epsilon: 1.0e-6
  fold_query_scale: false
  clip_frozen_gradients: false
  token_order: olmo_core
  loss_divisor: olmo_core
  flops_form: olmo_core
  load_balance_form: olmo_global
huggingface:
  lr_schedule_form: huggingface
  load_balance_form: huggingface
  gradient_clipping_epsilon: 1.0e-6
  fold_query_scale: false
  clip_frozen_gradients: false
