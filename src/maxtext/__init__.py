"""A JAX trainer for language models that takes MaxText's command line. docs/architecture.md is the map."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxtext.job import Job as Job
else:

    def __getattr__(name: str) -> Any:
        """`Job` loads when it is asked for, so that the commands start quickly."""
        if name != "Job":
            raise AttributeError(f"module 'maxtext' has no attribute {name!r}")
        from maxtext.job import Job

        return Job
