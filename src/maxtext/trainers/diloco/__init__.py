"""DiLoCo: replicas that train alone, and meet in an outer step."""
