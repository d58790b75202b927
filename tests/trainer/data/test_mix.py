import json

import pytest

from trainer.data.locations import Bucket, Numbered
from trainer.data.mix import Mix, Source, parse_mix
from trainer.errors import TrainerError

NUMBERED = {
    "url_template": "https://b.example/{}.ds",
    "start_index": 1,
    "n_left_pad_zeros": 3,
    "num_files": 9,
}
SOURCES = [
    {"location": location, "token_size_in_bytes": size, "shuffle": shuffle}
    for location, size, shuffle in [
        ({"SingleUrl": "https://a.example/A.ds?key=hunter2"}, "TwoBytes", "DontShuffle"),
        ({"NumberedFiles": NUMBERED}, "FourBytes", {"Seeded": [7] * 32}),
        ({"Gcp": {"bucket_name": "bucket", "filter_directory": ""}}, "TwoBytes", "DontShuffle"),
    ]
]
PAIRS = list(zip(SOURCES, [0.5, 2, 0], strict=True))
TEXT = json.dumps({"shuffle": {"Seeded": [1] * 32}, "providers": PAIRS}, indent=1)
MIX = Mix(
    (
        Source("https://a.example/A.ds?key=hunter2", 2),
        Source(Numbered("https://b.example/{}.ds", 1, 3, 9), 4, bytes([7] * 32)),
        Source(Bucket("bucket", ""), 2),
    ),
    (0.5, 2.0, 0.0),
    bytes([1] * 32),
)


def document(providers):
    return json.dumps({"shuffle": "DontShuffle", "providers": providers})


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("TwoBytes", " twobytes").replace("shuffle", "Shuffle ").replace("Gcp", "GCP").encode(),
        TEXT.replace('"https', '" https').replace("{\n", '{"note": 1,', 1).encode(),
    ],
)
def test_a_mix_as_people_save_it(content):
    assert parse_mix(content, "it") == MIX


def test_a_mix_without_weights():
    assert parse_mix(document(SOURCES).encode(), "it") == Mix(MIX.sources)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (TEXT[:-2] + ",}", r"line \d+, column \d+ is not JSON"),
        ("[]", "must be an object with the keys shuffle, providers"),
        ("[" * 100_000, "nested too deeply"),
        (TEXT.replace("0.5", "9" * 400), "too long a number"),
        (TEXT.replace("0.5", "-1"), r"weight of providers\[0\]"),
        (TEXT.replace("0.5", "NaN"), r"weight of providers\[0\]"),
        (TEXT.replace("0.5", "true"), r"weight of providers\[0\]"),
        (TEXT.replace("0.5", '"0.5"'), "without quotes"),
        (TEXT.replace("FourBytes", "Four"), r"providers\[1\]\.token_size_in_bytes"),
        (TEXT.replace("7,", "256,", 1), r"providers\[1\]\.shuffle must be"),
        (TEXT.replace("SingleUrl", "Url"), "just one of the keys"),
        (TEXT.replace("num_files", "files"), "NumberedFiles lacks num_files"),
        (TEXT.replace(": 3,", ": 1000000000,"), "n_left_pad_zeros must be a whole number from 0 to 255"),
        (TEXT.replace("A.ds", r"\ud800\u001b"), "one line of text"),
        (TEXT.replace("{\n", '{"Shuffle": 1,', 1), "'shuffle' is given twice"),
        (document([]), "1 to 64 sources"),
        (document(SOURCES * 22), "1 to 64 sources"),
        (document([SOURCES[0], PAIRS[1]]), r"all sources or all .* providers\[1\] is not"),
        (document(PAIRS[2:]), "every weight is 0"),
        (document([SOURCES[0] | {"weight": 3}]), r"weights go in \[source, weight\] pairs"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_and_no_value_quoted(text, fault):
    with pytest.raises(TrainerError, match=fault) as caught:
        parse_mix(text.encode(), "it")
    assert "hunter2" not in str(caught.value)
