"""Loads the markers for both tests/ and end_to_end/."""

pytest_plugins = ["tests.markers"]
