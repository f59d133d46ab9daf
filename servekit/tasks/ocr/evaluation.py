"""Scores an OCR model on a folder's true text, its true tables, or both."""

from pathlib import Path
from typing import Any

from servekit.common.errors import UserError
from servekit.common.loaded_archive import LoadedArchive
from servekit.tasks.base import Evaluation, Progress, answer_all
from servekit.tasks.ocr.table_scores import count_tables, table_scores
from servekit.tasks.ocr.transcripts import has_transcripts, read_transcripts
from servekit.tasks.ocr.true_tables import Tables, read_true_tables
from servekit.tasks.ocr.word_f1 import count_words, word_f1

_NOTHING = {"text": "", "pages": []}  # stands for a file that failed


def evaluate(model: LoadedArchive, folder: Path, progress: Progress) -> Evaluation:
    tables = read_true_tables(folder)
    texts, left_out = (
        read_transcripts(folder) if has_transcripts(folder) or not tables else ({}, [])
    )
    paths = list(texts | tables)
    results, failures = answer_all(model, paths, progress, {"tables": True} if tables else {})
    if not all(isinstance(e, dict) and isinstance(e.get("text"), str) for e in results.values()):
        raise UserError(f"{model.record.name}'s reply has no `text`, so it can't be scored.")
    results = dict.fromkeys(failures, _NOTHING) | results
    warnings = [f"{e} is left out: it has no .txt beside it." for e in left_out if e not in tables]
    scores = {}
    if texts:
        scores["word F1"] = word_f1([count_words(results[e]["text"], texts[e]) for e in texts])
    if tables:
        counts = [count_tables(tables_in(results[path]), tables[path]) for path in tables]
        scores |= table_scores(counts)
        if false := sum(each.false for each in counts):
            pages = sum(each.other_pages for each in counts)
            warnings.append(
                f"{false} tables were found on the {pages} pages that have no true one."
            )
    return Evaluation(len(paths), scores, ".3f", failures, warnings)


def tables_in(reply: Any) -> Tables:
    return {
        page.get("number", position): [table["rows"] for table in page.get("tables", ())]
        for position, page in enumerate(reply["pages"], 1)
    }
