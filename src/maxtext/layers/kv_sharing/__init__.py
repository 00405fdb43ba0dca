"""Cross-layer sharing of keys and values, in which a model's last layers reuse those of earlier layers."""
