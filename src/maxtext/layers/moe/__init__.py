"""The mixture of experts: a router, routed experts and shared ones."""
