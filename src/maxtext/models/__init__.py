"""One decoder, driven by the features of a ModelSpec."""
