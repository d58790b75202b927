"""The prompts of `--prompt-task`. Witnesses refer to them by index, so only ever append."""

PROMPTS = (
    "The lighthouse keeper opened the last letter and",
    "To bake a loaf of bread, you first",
    "The Moon causes tides because",
    "def is_prime(number):\n",
    "Question: Why is the sky blue?\nAnswer:",
    "In the fifteenth century, the printing press",
    "Dear neighbour,\n\nI am writing about",
    "A train covers 120 km in two hours, so its speed",
)
SAMPLE_TOKENS = 256
PIECE_TOKENS = 16  # what one witness holds
