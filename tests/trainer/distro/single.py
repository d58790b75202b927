"""The optimizer's steps, for one tensor."""

from trainer.distro import compress
from trainer.distro.aggregate import apply_all


def encode(momentum, gradient, chunking, *, lr, decay, previous=None):
    gradients, sent = ({} if value is None else {"": value} for value in (gradient, previous))
    return compress.encode_all({"": momentum}, gradients, {"": chunking}, lr=lr, decay=decay, previous=sent)[
        ""
    ]


def subtract(momentum, sent, chunking):
    encode(momentum, None, chunking, lr=0, decay=1, previous=sent)


def to_host(sent):
    return compress.to_host({"": sent})[""]


def apply_results(weights, results, chunking, settings, lr):
    apply_all({"": weights}, lambda _: results, {"": chunking}, settings, lr)
