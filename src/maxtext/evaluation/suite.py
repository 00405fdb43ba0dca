"""Until handoff."""
