# Muon, with one rate for all weights. docs/optimizers.md compares the optimizers. Name it as your job's base_config.
opt_type: muon
muon_consistent_rms: 0.2
muon_weight_decay: 0.1
learning_rate: 8.0e-3  # The best at a width of 128. Sweep it for your model, or carry it up with muP.
