"""The heavy operations. Each has one signature, a plain twin, and one place that picks the version to run."""
