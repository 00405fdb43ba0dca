"""Checks the settings of `inspect_data` before it imports the data readers, and prints the preview."""

import json
import os

from maxtext.checkpoint import record
from maxtext.configs.schema import Config
from maxtext.errors import InputError, warn
from maxtext.runtime.cluster import cpu_devices
from maxtext.specs.hardware import topology
from maxtext.storage.outputs import check_json_report, write_report
from maxtext.storage.paths import user_path


def inspect_data(config: Config) -> None:
    """Prints what the job would read, and writes any report_file."""
    if config.dataset_type == "synthetic":
        raise InputError("dataset_type=synthetic is one batch of random tokens. Set dataset_type, and name its files.")
    check_json_report("inspect_data", config.report_file)

    from maxtext.data import held_out_documents, source_sizes
    from maxtext.resume import tokenization
    from maxtext.tools.inspect_data import display
    from maxtext.tools.inspect_data.preview import Preview

    tokenization.check_training(config, record.starting_point(config))
    preview = Preview(config, _devices(config))
    summary = preview.summary()
    print(display.summary(preview, summary))
    if problem := source_sizes.mostly_lost(preview.sources, summary.sizes):
        warn(f"train refuses this data. {problem}")
    held_out_documents.warn_of_hashed_ids([x.document_split for x in preview.sources if x.document_split])
    if config.holds_out_documents and all(size.error is None and not size.held_out for size in summary.sizes):
        warn(f"train refuses this data. {held_out_documents.none_held_out(config, sum(map(len, preview.sources)))}")
    if summary.shortfall:
        warn(summary.shortfall)
    if config.report_file:
        write_report(user_path(config.report_file), json.dumps(display.as_json(preview, summary), indent=2) + "\n")
    if config.inspect_step is not None:
        print(display.batch(preview, config.inspect_step, preview.batch(config.inspect_step)), flush=True)


def _devices(config: Config) -> int | None:
    """Returns the number of devices that compile_topology or the environment gives, or None if neither does."""
    if config.compile_topology:
        slices = max(config.compile_topology_num_slices, 1)
        return topology(config.compile_topology, slices).devices * slices
    count = cpu_devices(os.environ) or 1
    return count if count > 1 else None
