"""DiLoCo: replicas train on their own, and an outer step merges their progress."""
