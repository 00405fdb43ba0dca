"""Local tasks for lm-evaluation-harness, cut from Python's own manual, and what its transformers backend makes of them.

As a script, in an environment with lm-eval[hf]: harness_cases.py FOLDER BATCH_SIZE TASK... writes FOLDER/theirs.json.
"""

import json
import random
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
# The words of a context, those of a choice, and the number of choices.
SHAPES = {"endings": (30, 10, 4), "words": (20, 2, 4), "pairs": (7, 18, 2)}
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "context",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
}
CHOICE["metric_list"] = [{"metric": "acc"}, {"metric": "acc_norm"}]
OTHERS = {
    "shots": ("words", CHOICE | {"num_fewshot": 2, "fewshot_split": "test", "fewshot_config": {"sampler": "first_n"}}),
    "rolling": (
        "documents",
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
        | {"metric_list": [{"metric": "bits_per_byte"}]},
    ),
    "writing": (
        "prompts",
        {"output_type": "generate_until", "doc_to_text": "context", "doc_to_target": "context"}
        | {"generation_kwargs": {"until": [","], "max_gen_toks": 12}, "metric_list": [{"metric": "exact_match"}]},
    ),
}


def write(folder, count):
    """Writes the data and the definition of each task into `folder`, with `count` items for each task."""
    draw = random.Random(0)
    paragraphs = [part.split() for topic in topics.values() for part in topic.split("\n\n") if len(part.split()) > 60]
    data = {}
    for name, (context, choice, choices) in SHAPES.items():
        data[name] = []
        for words in draw.choices(paragraphs, k=count):
            cut, answer = draw.randint(context // 2, 3 * context // 2), draw.randrange(choices)
            others = draw.sample([other for other in paragraphs if other[cut] != words[cut]], choices - 1)
            others.insert(answer, words)
            endings = [" ".join(x[cut : cut + draw.randint(choice // 2, 3 * choice // 2)]) for x in others]
            data[name].append({"context": " ".join(words[:cut]), "choices": endings, "answer": answer})
    texts = [" ".join(word for words in draw.sample(paragraphs, size) for word in words) for size in (1, 1, 2, 4, 7)]
    data |= {"documents": [{"text": text} for text in [*texts, "Ça va 🙂"]], "prompts": data["endings"][:6]}
    for name, items in data.items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    for name, (file, fields) in ({name: (name, CHOICE) for name in SHAPES} | OTHERS).items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{folder}/{file}.jsonl"}}}
        Path(folder, f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test"} | source | fields))


def evaluated(model, folder, names):
    """Runs the harness, and returns for each task its metrics, the model's answers and the seconds that they took."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager, found, seconds = TaskManager(include_path=str(folder), include_defaults=False), {}, []
    plain = model.loglikelihood

    def timed(requests):
        began = time.perf_counter()
        results = plain(requests)
        seconds.append(time.perf_counter() - began)
        return results

    model.loglikelihood = timed
    for name in names:
        results = lm_eval.simple_evaluate(model, tasks=[name], task_manager=manager)
        answers = [sample["filtered_resps"] for sample in results["samples"][name]]
        found[name] = {"metrics": results["results"][name], "answers": answers, "seconds": sum(seconds)}
        seconds.clear()
    return found


if __name__ == "__main__":
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    folder, size, *names = sys.argv[1:]
    # AutoTokenizer would drop the splitting of digits that this model's tokenizer.json asks for.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    theirs = HFLM(MODEL, tokenizer=tokenizer, dtype="float32", device="cpu", batch_size=int(size), max_length=LENGTH)
    # Its cache for one-token choices is faster, but gives wrong scores where one item's text continues another's.
    theirs.logits_cache = int(size) > 1
    Path(folder, "theirs.json").write_text(json.dumps(evaluated(theirs, folder, names), default=float))
