"""What disks do to files, and to the calls that ask for them."""

import errno
import os
import re
from types import SimpleNamespace

import orbax.checkpoint as ocp


def largest_file(step):
    return max((file for file in step.glob("items/**/d/*")), key=lambda file: file.stat().st_size)


def flip_a_bit(file, offset=None, bit=0):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 1 << bit
    file.write_bytes(content)


def zero_a_block(file):
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(4096))


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


def failing(function, when, number=errno.EIO):
    """`when` is asked about the first argument."""

    def fail(first, *others, **options):
        if when(first):
            raise OSError(number, os.strerror(number))
        return function(first, *others, **options)

    return fail


def fail_saves(monkeypatch, number, when):
    """The arrays are written, and then the background reports the error. `when` is asked about the step."""
    save = ocp.PyTreeCheckpointHandler.async_save

    async def async_save(handler, folder, **options):
        writes, step = await save(handler, folder, **options), int(re.match(r"\d+", folder.parent.name)[0])
        return [*writes, SimpleNamespace(result=lambda: failing(bool, when, number)(step))]

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "async_save", async_save)
