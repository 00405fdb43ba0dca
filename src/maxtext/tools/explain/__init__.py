"""`maxtext explain`: replays a step of a run, and says why its loss came out as it did."""
