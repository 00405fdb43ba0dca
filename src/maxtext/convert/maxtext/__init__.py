"""Reads the checkpoints that MaxText writes."""
