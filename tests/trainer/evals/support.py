"""A model with a real tokenizer, a task for it, and its scores computed with transformers alone."""

import json
import random

from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.tiny import text_tokens, write_llama

VOCAB, START, END = 400, 2, 0  # the start is not 1, which stands in where there is no <s>


def write_model(folder, *, seed=0, context=256):
    """Its weights are large enough for the context to decide between choices."""
    write_llama(folder, seed=seed, vocab=VOCAB, context=context)
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor * 12 if tensor.ndim > 1 else tensor for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["</s>", "<pad>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text_tokens()[:20_000].decode(errors="ignore")], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def make_questions(count, seed=0):
    """Of uneven lengths, with characters of several bytes."""
    draw = random.Random(seed)
    words = [*text_tokens()[:3000].decode().split(), *["été", "größer", "模型"] * 20]

    def phrase(most):
        return " ".join(draw.choices(words, k=draw.randint(1, most)))

    return [
        {
            "context": f"Question: {phrase(5)}\nAnswer:",
            "choices": (choices := [phrase(2) for _ in range(draw.randint(2, 4))]),
            "answer": draw.randrange(len(choices)),
        }
        for _ in range(count)
    ]


def write_task(file, questions):
    file.write_text("".join(json.dumps(one, ensure_ascii=False) + "\n" for one in questions), "utf-8")
    return file


class Direct:
    """One sequence at a time, with no code of ours."""

    def __init__(self, folder, seq_len=10**6):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model, self.seq_len = AutoModelForCausalLM.from_pretrained(folder).eval(), seq_len
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def log_prob(self, tokens, count):
        """Of the last `count` tokens."""
        import torch

        tokens = tokens[-self.seq_len :]
        with torch.no_grad():
            table = self.model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
        return sum(table[at - 1, tokens[at]].item() for at in range(len(tokens) - count, len(tokens)))

    def choices(self, question):
        context = question["context"]
        wholes = [self.ids(context + " " + choice) for choice in question["choices"]]
        start = self.tokenizer.get_vocab().get("<s>", 1)
        return [self.log_prob([start, *whole], len(whole) - len(self.ids(context))) for whole in wholes]

    def scores(self, questions):
        """acc_uncond is for contexts that end with a line "Answer:"."""
        hits = {"acc_norm": 0, "acc": 0, "acc_uncond": 0}
        for question in questions:
            rows = list(zip(self.choices(question), question["choices"], strict=True))
            alone = [self.ids("Answer: " + choice) for choice in question["choices"]]
            for metric, values in {
                "acc": [score for score, _ in rows],
                "acc_norm": [score / len(choice.encode("utf-8")) for score, choice in rows],
                "acc_uncond": [
                    score - self.log_prob(ids, len(ids) - 1)
                    for (score, _), ids in zip(rows, alone, strict=True)
                ],
            }.items():
                hits[metric] += max(range(len(values)), key=values.__getitem__) == question["answer"]
        return {metric: count / len(questions) for metric, count in hits.items()}

    def greedy(self, prompt, count):
        import torch

        start = self.tokenizer(prompt)["input_ids"]
        whole = self.model.generate(
            torch.tensor([start]), max_new_tokens=count, do_sample=False, eos_token_id=END, pad_token_id=1
        )
        return whole[0, len(start) :].tolist()
