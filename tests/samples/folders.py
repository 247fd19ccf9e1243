"""Tiny jobs, and changes to their checkpoints, for the tests of a folder's life."""

import json
import zlib

import torch

from stoke_like import Stoke


def job(**options):
    module = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    return Stoke(module, optimizer, batch_size_per_device=1, **{"verbose": False} | options)


def step(s, count=1):
    for _ in range(count):
        s.backward(s.model(torch.ones(1)).sum())
        s.step()
    return s


def rewrite_manifest(checkpoint, *, without=(), **changes):
    """Change keys of a manifest, and give it the checksum that fits."""
    file = checkpoint / "manifest.json"
    fields = json.loads(file.read_text()) | changes
    fields = {key: value for key, value in fields.items() if key not in ("crc32", *without)}
    body = json.dumps(fields, indent=1).encode().removesuffix(b"\n}")
    file.write_bytes(b'%s,\n "crc32": %d\n}\n' % (body, zlib.crc32(body)))


def as_released(checkpoint, **changes):
    """Make it what the first release would have written."""
    rewrite_manifest(checkpoint, without=["lineage"], **changes)
    return checkpoint


def rewrite_file(checkpoint, pattern, change):
    """Change a file's bytes, and enter its new size and checksum in the manifest."""
    (file,) = checkpoint.glob(pattern)
    file.write_bytes(data := change(file.read_bytes()))
    files = json.loads((checkpoint / "manifest.json").read_text())["files"]
    rewrite_manifest(checkpoint, files=files | {file.name: [len(data), zlib.crc32(data)]})
