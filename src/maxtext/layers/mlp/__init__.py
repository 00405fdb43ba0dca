"""The dense feed-forward part."""
