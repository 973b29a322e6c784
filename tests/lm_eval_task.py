"""A local task for lm_eval, through a server and through its own backend."""

import json

QUESTIONS = [
    ("The film was", [" great.", " awful, so awful.", " a book"]),
    ("Köln lies on the", [" Rhine", " Thames", " moon, I think"]),
    ("2 + 2 =", [" 4", " 5", " 22"]),
    ("A naïve reader of 1984 would say that it is", [" a novel", " a year", " 日本語"]),
]


def scores_of(model, url, folder):
    """Each choice's log-likelihood, from the server and from transformers in float32."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = ({"text": text, "choices": choices, "label": 0} for text, choices in QUESTIONS)
    (path := folder / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
    }
    backends = {
        "local-completions": f"model={model},base_url={url}/v1/completions,max_length=512",
        "hf": f"pretrained={model},dtype=float32",
    }
    for backend, arguments in backends.items():
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            backend, arguments, [task], device="cpu", task_manager=manager
        )
        yield [score for one in found["samples"]["local"] for score, _ in one["filtered_resps"]]
