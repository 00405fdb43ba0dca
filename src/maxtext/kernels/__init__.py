"""The heavy operations. Each has one signature, a reference implementation, and one place that selects its kernel."""
