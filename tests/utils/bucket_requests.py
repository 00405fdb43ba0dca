"""The kinds of request that a run makes of a bucket, as patterns for a `proxy.Fault`."""

ASK = "(list|stat|read) .*"  # A client may use any of these to learn whether something is there.

# These come before a resumed run has changed anything but its lease.
STARTING = {
    "listing the data": "list data/$",
    "asking for a data file": "(list|stat) data/.*jsonl",
    "reading the lease": ASK + r"\.lease",
    "taking the lease": r"write .*\.lease",
    "listing the steps": "list .*checkpoints/$",
    "asking whether a step is whole": ASK + r"\d/commit_success",
    "reading the manifest": ASK + "/manifest/metadata",
    "reading the cursor": ASK + "/iter/metadata",
    "reading the list of arrays": ASK + "/_METADATA",
    "reading the database's root": ASK + r"/items/manifest\.ocdbt",
    "reading the database's nodes": "read .*/items/d/",
    "reading arrays": r"read .*/ocdbt\.process_\d/d/",
}
# These come again and again in a run that saves and prunes.
RUNNING = {
    "reading documents": "read data/",
    "checking the lease": ASK + r"\.lease",
    "writing arrays": r"write .*/ocdbt\.process_\d/d/",
    "writing a host's root": r"write .*/ocdbt\.process_\d/manifest",
    "writing the shardings": "write .*/_sharding",
    "writing the list of arrays": "write .*/_METADATA",
    "listing the hosts' parts": r"list .*/items/(ocdbt\.process_)?$",
    "merging the hosts' parts": r"write .*/items/(d/|manifest\.ocdbt)",
    "writing the cursor and manifest": "write .*/(iter|manifest)/metadata",
    "committing": r"write .*\d/commit_success",
    "withdrawing an old step": r"delete .*\d/commit_success",
    "listing an old step": r"list .*checkpoints/\d+/$",
    "deleting an old step": r"delete .*checkpoints/\d+(?!\d|/commit_success|/items/_METADATA)",
}
