"""A peer's result, as `PayloadSchema.check` reads it. The first byte chooses the schema."""

import numpy as np

from trainer.distro.payload import PayloadError, PayloadSchema, TensorResult, write_header
from trainer.distro.settings import DistroSettings
from trainer.distro.wire import ElementType, TensorRecord, varint

SHAPES = {"matrix": (20, 40), "vector": (7,), "cube": (2, 3, 4)}  # indices of two bytes, and of one
SCHEMAS = [PayloadSchema(SHAPES, DistroSettings(chunk=20, top_k=3, one_bit=bit)) for bit in (True, False)]


def seeds():
    source = np.random.default_rng(0)
    for choice, kind in [(0, ElementType.BOOL), (1, ElementType.FLOAT32), (1, ElementType.BFLOAT16)]:
        records = []
        for chunking in SCHEMAS[choice].chunkings.values():
            indices = source.random((chunking.count, chunking.size)).argsort()[:, : chunking.kept]
            result = TensorResult(indices, source.normal(size=indices.shape))
            records.append(TensorRecord(chunking, [kind]).write(result.indices, result.values, kind))
        for header in (write_header(0, 0, (0, 0)), write_header(2**32 - 1, 300, (2**40, 2**64 - 1))):
            yield bytes([choice]) + header + varint(len(records)) + b"".join(records)


def decode(choice, data):
    schema = SCHEMAS[choice % len(SCHEMAS)]
    try:
        schema.check(data)
    except PayloadError:
        return False
    payload = schema.read(data)
    for name, chunking in schema.chunkings.items():
        result = payload.result(name)
        assert result.indices.max() < chunking.size
        assert all(len(set(chunk)) == chunking.kept for chunk in result.indices.tolist())
        assert np.isfinite(result.values).all()
    return True
