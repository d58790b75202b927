"""What the demo trains: a 115,008-parameter Llama, on the bytes of Python's own documentation."""

import math
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from chain_client.protocol.state import RunMetadata
from trainer.data import Batch
from trainer.models.random_init import write_llama

ABOUT = RunMetadata("Tiny Llama", "Learning Python's documentation, a byte at a time.", 115_008, 256)
RUN_FILE = "run.toml"
SPEED = 20  # chain seconds per real second: every round waits for at least one chain second
SEQ_LEN = 64
SAMPLES_PER_CLIENT = 16
_VALIDATION_SAMPLES = 128

# The folders are relative because a temporary folder's path can exceed the 64 bytes that the chain holds.
_RUN = """\
[config]
epoch_time = {epoch}
warmup_time = {timeout}
max_round_train_time = {timeout}
round_witness_time = 1
cooldown_time = 1
waiting_for_members_extra_time = 1
min_clients = {clients}
init_min_clients = {clients}
witness_nodes = 0
verification_percent = 0
global_batch_size_start = {batch}
global_batch_size_end = {batch}
global_batch_size_warmup_tokens = 0
total_steps = {total_steps}

[model.LLM]
architecture = "HfLlama"
data_type = "Pretraining"
max_seq_len = {seq_len}
cold_start_warmup_steps = 0
checkpoint.Hub.repo_id = "./model"
data_location.Local = "./data"

[model.LLM.lr_schedule.Constant]
base_lr = 4e-3
warmup_init_lr = 0.0
warmup_steps = 5

[model.LLM.optimizer.Distro]
clip_grad_norm = 1.0
compression_decay = 0.999
compression_topk = 8
compression_chunk = 16
quantize_1bit = true
"""


@dataclass(frozen=True)
class Text:
    held_out: Batch
    frequency_loss: float  # the validation loss of a unigram model


def write(folder: Path, clients: int, steps: int) -> Text:
    """The model, the token file and the run file."""
    write_llama(folder / "model", hidden=64, mlp=128, kv_heads=4, context=SEQ_LEN)
    batch, timeout = clients * SAMPLES_PER_CLIENT, SPEED * 5 * max(clients, 2)
    sizes = {"clients": clients, "batch": batch, "total_steps": steps + 1, "seq_len": SEQ_LEN}
    (folder / RUN_FILE).write_text(_RUN.format(timeout=timeout, epoch=timeout + SPEED, **sizes))

    text = np.frombuffer("\n".join(topics[name] for name in sorted(topics)).encode(), np.uint8)
    random = np.random.default_rng(0)
    samples = random.permutation(text[: len(text) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN))
    validation, training = samples[:_VALIDATION_SAMPLES], samples[_VALIDATION_SAMPLES:]
    (folder / "data").mkdir()
    with (folder / "data" / "text.ds").open("wb") as file:
        for _ in range(math.ceil((steps + 1) * batch / len(training))):
            file.write(random.permutation(training).astype("<u2").tobytes())

    counts = np.bincount(training.ravel(), minlength=256) + 1
    return Text(
        Batch(validation.astype(np.int32)), -float(np.log(counts / counts.sum())[validation[:, 1:]].mean())
    )
