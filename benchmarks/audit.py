"""How often the audit reports each kind of member, on the demo's model and settings, in one process.

python -m benchmarks.audit [--seeds 1 2 3 4 5] [--steps 160] [--scores FOLDER]

Six honest members train with the lookahead and the two rounds' delay. Beside them one member sends noise and
one trains on the wrong samples, and both are applied. Every round, each honest member's batch is audited by
its neighbour, once with the honest result and once with each kind of false one in its place.
"""

import argparse
import json
import math
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from chain_client.cli.demo import assets
from chain_client.protocol.audit import ROUNDS, PeerScores, Scores, Verdict, margin
from trainer import Distro
from trainer.data import LocalTokens
from trainer.distro.audit_score import count_votes, support
from trainer.distro.payload import PayloadSchema, TensorResult
from trainer.distro.settings import DistroSettings
from trainer.models.random_init import write_llama

HONEST = 6
CHUNK, TOP_K, RATE, WARMUP_STEPS = 16, 8, 4e-3, 5
# The thresholds were chosen on these steps, with seed 0 and three members.
TUNING_STEPS = (range(20), range(80, 100), range(200, 220), range(380, 400))


def rate(step):
    return RATE * min(1, max(0, step + 1) / WARMUP_STEPS)


class Swarm:
    def __init__(self, folder, seed, steps):
        assets.write(folder, HONEST + 1, steps)
        write_llama(folder / "model", seed=seed, hidden=64, mlp=128, kv_heads=4, context=assets.SEQ_LEN)
        self.model = AutoModelForCausalLM.from_pretrained(folder / "model")
        self.parameters = dict(self.model.named_parameters())
        shapes = {name: tuple(tensor.shape) for name, tensor in self.parameters.items()}
        self.schema = PayloadSchema(shapes, DistroSettings(CHUNK, TOP_K))
        self.members = [Distro(self.parameters, CHUNK, TOP_K) for _ in range(HONEST + 1)]
        self.random = np.random.default_rng(seed)
        samples = LocalTokens(folder / "data", assets.SEQ_LEN, 256)
        tokens = self.random.permutation(samples.read(0, len(samples) - 1).input_ids)
        shape = steps, len(self.members), assets.SAMPLES_PER_CLIENT, assets.SEQ_LEN
        self.batches = torch.from_numpy(tokens.ravel()[: np.prod(shape)].reshape(shape)).long()

    def gradient(self, step, member):
        self.model.zero_grad()
        tokens = self.batches[step, member]
        self.model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        return {name: tensor.grad for name, tensor in self.parameters.items()}

    def train(self, step):
        """The honest results, then the one for the wrong samples, then the noise."""
        payloads = []
        for number, member in enumerate(self.members):
            with member.lookahead(rate(step - 1)):
                self.gradient(step, number)
            payloads.append(member.encode(rate(step)))
        return [*payloads, self.noise()]

    def noise(self):
        results = {}
        for name, chunking in self.schema.chunkings.items():
            indices = self.random.random((chunking.count, chunking.size)).argsort()[:, : chunking.kept]
            results[name] = TensorResult(indices, self.random.normal(size=indices.shape))
        return self.schema.write(results)

    def audit(self, step, payloads, earlier):
        """For each honest member's batch, the scores of what might have been sent for it."""
        gradients = [self.gradient(step, member) for member in range(HONEST)]
        for peer in range(HONEST):
            auditor = (peer + 1) % HONEST
            sent = {
                "honest": payloads[peer],
                "noise": payloads[-1],
                "copy of a third member's": payloads[peer - 1],
                "copy of the auditor's": payloads[auditor],
                "its own of the round before": earlier[peer] if earlier else payloads[-1],  # none at first
                "computed for another batch": payloads[-2],
            }
            read = [self.schema.read(payload) for payload in (*sent.values(), payloads[auditor])]
            supports = []
            for name, chunking in self.schema.chunkings.items():
                results = [payload.result(name) for payload in read]
                supports.append([support(gradients[one][name], results, chunking) for one in (peer, auditor)])
            *theirs, ours = (margin(*votes) for votes in count_votes(supports))
            yield {kind: Scores(score, -ours) for kind, score in zip(sent, theirs, strict=True)}


def simulate(seed, steps):
    """Scores by step, honest member and kind."""
    with tempfile.TemporaryDirectory() as folder:
        swarm, payloads, scores = Swarm(Path(folder), seed, steps), {}, []
        for step in range(steps + 1):
            swarm.members[0].apply(payloads.get(step - 2, []), rate(step))
            if step < steps:
                payloads[step] = swarm.train(step)
            if step:
                scores.append(list(swarm.audit(step - 1, payloads[step - 1], payloads.get(step - 2))))
    return scores


def verdicts(rounds):
    """The verdict on each member and kind, from `ROUNDS` rounds."""
    for member in zip(*rounds, strict=True):
        for kind in member[0]:
            history = PeerScores()
            findings = [history.add(Scores(*scores[kind])) for scores in member]
            yield kind, findings[-1]


def upper_bound(count, total):
    """Clopper and Pearson's: the highest rate at which so few would be seen one time in twenty."""
    rates = np.linspace(0, 1, 10_001)
    chances = sum(
        float(math.comb(total, n)) * rates**n * (1 - rates) ** (total - n) for n in range(count + 1)
    )
    return rates[chances >= 0.05].max()


def interval(count, total):
    return f"{1 - upper_bound(total - count, total):.2%} to {upper_bound(count, total):.2%}"


def show(title, findings):
    print(f"\n{title}\n\n| Result | Reported | Bounds | Inconclusive | Score: least, mean, most |")
    print("| --- " * 5 + "|")
    for kind, found in findings.items():
        counts, scores = Counter(one.verdict for one in found), [one.scores.peer for one in found]
        reported, total = counts[Verdict.SUSPECT], len(found)
        print(
            f"| {kind} | {reported} of {total} | {interval(reported, total)} | "
            f"{counts[Verdict.INCONCLUSIVE]} | {min(scores):.2f}, {np.mean(scores):.2f}, {max(scores):.2f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--scores", type=Path, help="keep each seed's scores here, and reuse them")
    options = parser.parse_args()
    torch.set_num_threads(1)

    tables = defaultdict(lambda: defaultdict(list))
    for seed in options.seeds:
        file = options.scores and options.scores / f"{seed}-{options.steps}.json"
        scores = json.loads(file.read_text()) if file and file.exists() else simulate(seed, options.steps)
        if file:
            file.write_text(json.dumps(scores))
        for start in range(0, options.steps - ROUNDS + 1, ROUNDS):
            tuned = any(start in steps for steps in TUNING_STEPS)
            title = "New seeds, at the steps used for tuning" if tuned else "New seeds and new steps"
            for kind, finding in verdicts(scores[start : start + ROUNDS]):
                tables[title][kind].append(finding)
                tables["All"][kind].append(finding)
    for title in sorted(tables, reverse=True):
        show(title, tables[title])


if __name__ == "__main__":
    main()
