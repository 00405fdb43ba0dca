"""What a step minimizes: the cross-entropy, multi-token prediction, and the losses of parts and objectives."""
