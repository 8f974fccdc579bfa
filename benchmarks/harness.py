"""Run lm-eval through a running `pydflash serve`, and through its own transformers back end in float32.

The tasks are small and our own: a model wrote the texts and the questions, and chose their answers. They show
whether two back ends agree, not how good a model is. Run this in an environment of its own, after
pip install 'lm-eval[api]' accelerate transformers torch.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import lm_eval

# Each has its right answer first.
QUESTIONS = [
    ("The capital of Australia is", "Canberra", "Sydney", "Perth"),
    ("Water boils at sea level at", "100 degrees Celsius", "50 degrees Celsius", "300 degrees Celsius"),
    ("A hexagon has", "six sides", "five sides", "eight sides"),
    ("In Python, len([3, 1, 2]) is", "3", "6", "2"),
    ("The planet closest to the Sun is", "Mercury", "Venus", "Mars"),
    ("17 times 3 equals", "51", "41", "57"),
    ("Bees make", "honey", "silk", "milk"),
    ("The German word for apple is", "Apfel", "Äpfelchen", "Birne"),
    ("Binary search takes time that is", "logarithmic", "linear", "quadratic"),
    ("The chemical symbol of iron is", "Fe", "Ir", "In"),
    ("If today is Friday, the day after tomorrow is", "Sunday", "Saturday", "Monday"),
    ("A whale breathes with", "lungs", "gills", "its skin"),
]
TEXTS = [
    "The ferry left at six, before the fog had lifted. Most of the passengers slept, and the few who did not "
    "stood at the rail with paper cups of coffee, watching the harbour lights go out one after another. By "
    "noon the island was in sight: a low green line, a white church, and a jetty on which someone had "
    "already set out crates of fish. Nobody hurried, since the next boat would not leave until Thursday.",
    "def merge(left, right):\n    merged, i, j = [], 0, 0\n    while i < len(left) and j < len(right):\n"
    "        if left[i] <= right[j]:\n            merged.append(left[i])\n            i += 1\n"
    "        else:\n            merged.append(right[j])\n            j += 1\n"
    "    return merged + left[i:] + right[j:]\n",
    "Ein Stück Käsekuchen kostet 3,50 €, ein café crème 2,80 €. Drei Gäste zahlen also 18,90 €. 谢谢!",
]
METRICS = {"choices": ["acc", "acc_norm"], "texts": ["word_perplexity", "byte_perplexity", "bits_per_byte"]}


def tasks(folder: Path) -> list[dict[str, Any]]:
    def task(name: str, rows: list[dict[str, Any]], **settings: Any) -> dict[str, Any]:
        (file := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = {"data_files": {"test": str(file)}, "cache_dir": str(folder)}
        metrics = [{"metric": metric} for metric in METRICS[name]]
        common = {
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
            "metric_list": metrics,
        }
        return {"task": name, **common, **settings}

    questions = [{"question": question, "choices": choices} for question, *choices in QUESTIONS]
    return [
        task(
            "choices",
            questions,
            output_type="multiple_choice",
            doc_to_text="question",
            doc_to_choice="choices",
            doc_to_target=0,
        ),
        task(
            "texts",
            [{"text": text} for text in TEXTS],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
    ]


def evaluate(folder: Path, back_end: str, **arguments: Any) -> dict[str, Any]:
    return lm_eval.simple_evaluate(back_end, arguments, tasks(folder), device="cpu", bootstrap_iters=0)


def loglikelihoods(result: dict[str, Any], task: str) -> list[float]:
    answers = [answer for sample in result["samples"][task] for answer in sample["filtered_resps"]]
    return [answer[0] if isinstance(answer, tuple | list) else answer for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the checkpoint that the server's model was converted from")
    parser.add_argument("--url", default="http://127.0.0.1:9931/v1/completions")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = evaluate(Path(folder), "local-completions", model=args.model, base_url=args.url)
        theirs = evaluate(Path(folder), "hf", pretrained=args.model, dtype="float32")

    cells = [["task", "measure", "pydflash", "transformers"], ["---"] * 4]
    for task, metrics in METRICS.items():
        for metric in metrics:
            values = (f"{result['results'][task][f'{metric},none']:.6f}" for result in (ours, theirs))
            cells.append([task, metric, *values])
        pairs = list(zip(loglikelihoods(ours, task), loglikelihoods(theirs, task), strict=True))
        largest = max(abs(a - b) for a, b in pairs)
        cells.append([task, f"largest difference of {len(pairs)} log-likelihoods", f"{largest:.1e}", ""])
    print("\n".join(f"| {' | '.join(row)} |" for row in cells))


if __name__ == "__main__":
    main()
