"""The real lm-eval, on stand-ins: the datasets library takes a folder that bears a data set's name."""

import json
from pathlib import Path

import pytest

from tests.tiny import write_llama
from tests.trainer.evals.support import Direct, make_questions, write_model
from trainer.errors import TrainerError
from trainer.evals import commands, download_tasks, parse_tasks
from trainer.evals.process import EvalProcess
from trainer.evals.questions import MultipleChoice
from trainer.evals.scoring import grade_question
from trainer.evals.tasks import NAMED
from trainer.evals.tokenizer import EvalTokenizer

lm_eval = pytest.importorskip("lm_eval")

SPLITS = ("train", "validation", "test", "dev", "val")
LETTERED = {"choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "2"}
ARC = MultipleChoice("Question: Sky?\nAnswer:", ("red", "blue"), 1)
MMLU = {"question": "Sky?", "choices": ["red", "blue", "tan", "pink"], "answer": 1}
OPTIONS = "Sky?\nA. red\nB. blue\nC. tan\nD. pink\n"
HELLASWAG = {"activity_label": "Art", "ctx_a": "Look. [title] Up", "ctx_b": "it is", "label": "1"}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def stand_in(name, configs, rows):
    folder = Path(name)
    folder.mkdir(parents=True)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [{"split": split, "path": "rows.jsonl"} for split in SPLITS]
    card = {"configs": [{"config_name": config, "data_files": files} for config in configs]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


def subjects(pattern, prefix):
    files = (Path(lm_eval.__file__).parent / "tasks").glob(pattern)
    return [file.stem.removeprefix(prefix) for file in files]


def questions_of(name, seed=0, limit=None):
    return parse_tasks(name)[0].questions(seed, limit)


def test_arc_gets_the_scores_of_a_direct_computation(tmp_path):
    from trainer.generate import LocalModel

    asked = make_questions(40)
    rows = [
        {
            "question": one["context"].removeprefix("Question: ").removesuffix("\nAnswer:"),
            "choices": {"text": one["choices"], "label": list("ABCD")[: len(one["choices"])]},
            "answerKey": "ABCD"[one["answer"]],
        }
        for one in asked
    ]
    stand_in("allenai/ai2_arc", ["ARC-Easy"], rows)
    download_tasks(["arc_easy"])
    assert list((tmp_path / "cache").rglob("*.arrow"))

    (task,), folder = parse_tasks("arc_easy"), write_model(tmp_path / "model")
    model, tokenizer = LocalModel(folder), EvalTokenizer(folder)
    grades = [
        grade_question(question, task.metrics, model, tokenizer).right for question in task.questions(0, None)
    ]
    scores = {metric: sum(one[metric] for one in grades) / len(grades) for metric in task.metrics}
    assert scores == Direct(folder).scores(asked)
    assert len(set(scores.values())) == 3  # so that no metric passes for another


@pytest.mark.parametrize(
    ("name", "data_set", "config", "row", "expected"),
    [
        ("arc_challenge", "allenai/ai2_arc", "ARC-Challenge", {"question": "Sky?", **LETTERED}, ARC),
        ("piqa", "baber/piqa", "default", {"goal": "Sky?", "sol1": "red", "sol2": "blue", "label": 1}, ARC),
        (
            *("openbookqa", "allenai/openbookqa", "main", {"question_stem": "The sky is", **LETTERED}),
            MultipleChoice("The sky is", ("red", "blue"), 1),
        ),
        (
            *("boolq", "aps/super_glue", "boolq", {"passage": "Look.", "question": "blue", "label": 1}),
            MultipleChoice("Look.\nQuestion: blue?\nAnswer:", ("no", "yes"), 1),
        ),
        (
            *("hellaswag", "Rowan/hellaswag", "default", HELLASWAG | {"endings": ["so [x] red", "blue"]}),
            MultipleChoice("Art: Look.. Up It is", ("so red", "blue"), 1),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_task_asks_in_upstreams_words(name, data_set, config, row, expected):
    stand_in(data_set, [config], [row])
    assert questions_of(name) == [expected]


@pytest.mark.slow
def test_a_task_with_subjects_asks_of_them_all():
    stand_in("cais/mmlu", subjects("mmlu/default/mmlu_*.yaml", "mmlu_"), [MMLU])
    row = {"question": "Sky?", "A": "red", "B": "blue", "C": "tan", "D": "pink", "answer": "B"}
    stand_in("ceval/ceval-exam", subjects("ceval/ceval-valid_*.yaml", "ceval-valid_"), [row])
    about, letters = "questions (with answers) about anatomy.\n\n", tuple("ABCD")
    chinese = f"以下是中国关于法学的单项选择题，请选出其中的正确答案。\n\n{OPTIONS}答案："  # noqa: RUF001
    for name, count, context, choices in [
        ("mmlu", 57, f"The following are multiple choice {about}{OPTIONS}Answer:", letters),
        ("mmlu_cf", 57, f"The following are {about}{ARC.context}", tuple(MMLU["choices"])),
        ("ceval_valid", 52, chinese, letters),
    ]:
        asked = questions_of(name)
        assert len(set(asked)) == count
        assert MultipleChoice(context, choices, 1) in asked


@pytest.mark.slow
def test_mmlu_pro_shows_five_examples_of_the_subject_in_the_seeds_order():
    rows = [
        {"category": category, "question": f"{category} {number}?", "options": ["x", "y"], "answer": "B"}
        | {"cot_content": f"A: Let's think step by step. <{category} {number}> The answer is (B)."}
        for category in (name.replace("_", " ") for name in subjects("mmlu_pro/mmlu_pro_*.yaml", "mmlu_pro_"))
        for number in range(6)
    ]
    stand_in("TIGER-Lab/MMLU-Pro", ["default"], rows)
    ending = "Question:\nlaw 3?\nOptions:\nA. x\nB. y\nAnswer: Let's think step by step."
    one, other = (next(q for q in questions_of("mmlu_pro", s) if q.context.endswith(ending)) for s in (1, 2))
    assert (one.answer, one.context.count("<"), one.context.count("<law ")) == ("B", 5, 5)
    assert one != other


@pytest.mark.slow
async def test_the_evaluation_process_loads_a_named_task(tmp_path, monkeypatch):
    async def run_model(query):
        asked.append(query.sequences)
        return commands.LogProbs([-9.0, -1.0])

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stand_in("allenai/ai2_arc", ["ARC-Easy"], [{"question": "Sky?", **LETTERED}])
    process, asked = EvalProcess(run_model), []
    try:
        await process.call(commands.UseModel(write_llama(tmp_path / "model"), 64))
        result = await process.call(commands.GradeDocument(commands.OpenTask(NAMED["arc_easy"], 0, None), 0))
        with pytest.raises(TrainerError, match="cannot load the data of piqa"):
            await process.call(commands.OpenTask(NAMED["piqa"], 0, None))
    finally:
        await process.close()
    assert result == commands.Graded(is_right=True, was_cut=False)
    assert asked == [[[1, *f"{ARC.context} {choice}".encode()] for choice in ARC.choices]]


def test_unreachable_data_is_one_line():
    with pytest.raises(TrainerError, match=r"^cannot load the data of piqa \(.*\): check the network.*$"):
        download_tasks(["piqa"])
