"""Renders conversations with a chat template, and finds the tokens that the model is trained on."""
