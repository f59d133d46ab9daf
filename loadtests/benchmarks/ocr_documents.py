"""Time OCR on whole PDFs. Each needs `make archive`, and a machine with no other work.

    python -m loadtests.benchmarks.ocr_documents layer        text_layer=auto against OCR
    python -m loadtests.benchmarks.ocr_documents ocrmypdf DIR a scan of 20 of DIR's pages
    python -m loadtests.benchmarks.ocr_documents lone OLD.mar one request, beside an older archive
    python -m loadtests.benchmarks.ocr_documents long         `batch` on 50 and on 500 pages

DIR is laid out as for `servekit evaluate ocr`.
"""

import io
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import matplotlib
import psutil
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

from loadtests.benchmarks.ocr_readers import encode, read_with_servekit
from loadtests.benchmarks.table_pages import prose_page, sentence
from servekit.bench.analysis.stats import paired_ratio
from servekit.common.archive import Archive
from servekit.common.loaded_archive import LoadedArchive
from servekit.common.project import Project
from servekit.server.private import private_server
from servekit.tasks.ocr.transcripts import read_transcripts
from servekit.tasks.ocr.word_f1 import count_words, word_f1

PAGES, ROUNDS = 20, 3
ARCHIVE = Project().store / "ocr.mar"


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def scan_of(pages: list[Image.Image], dpi: int) -> bytes:
    return encode(pages[0], "PDF", save_all=True, append_images=pages[1:], resolution=dpi)


def layer() -> None:
    rng, file = random.Random(0), io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(file) as pdf:
        for _ in range(PAGES):
            figure = Figure(figsize=(8.5, 11))
            for row in range(45):
                figure.text(0.1, 0.92 - 0.019 * row, sentence(rng, 12), size=10)
            pdf.savefig(figure)
    with LoadedArchive(ARCHIVE, on_cpu=True) as model:
        model.warm_up()

        def per_page(count: int, mode: str) -> float:
            options = {"pages": f"1-{count}", "text_layer": mode}
            return seconds_of(lambda: read_with_servekit(model, file.getvalue(), **options)) / count

        times = [(per_page(2, "ignore"), per_page(PAGES, "auto")) for _ in range(ROUNDS)]
        by_ocr, own = zip(*times, strict=True)
        print(f"seconds a page: OCR {min(by_ocr):.2f}, text layer {min(own):.3f}")
        print(f"  for a lone page {per_page(1, 'auto'):.3f}")
        print(f"speed over OCR's: {paired_ratio(by_ocr, own).describe('.0f')}")


def ocrmypdf(folder: str) -> None:
    chosen = list(islice(cycle(read_transcripts(Path(folder))[0].items()), PAGES))
    with tempfile.TemporaryDirectory() as work:
        scan = Path(work, "scan.pdf")
        scan.write_bytes(scan_of([Image.open(path).convert("RGB") for path, _ in chosen], 300))
        print(f"the scan: {scan.stat().st_size / 1e6:.2f} MB")
        ours, theirs = Path(work, "ours/scan.pdf"), Path(work, "theirs.pdf")
        commands = {
            ours: [*_batch(scan), "--format", "pdf", "--documents", str(ours.parent)],
            theirs: ["ocrmypdf", "--quiet", "--output-type", "pdf", str(scan), str(theirs)],
        }
        for result, command in commands.items():
            seconds, _ = _run(command)
            texts = subprocess.check_output(["pdftotext", result, "-"]).decode().split("\f")
            counts = [count_words(a, b) for a, (_, b) in zip(texts, chosen, strict=False)]
            size = result.stat().st_size / 1e6
            name = "servekit" if result == ours else "OCRmyPDF"
            print(f"{name}: word F1 {word_f1(counts).value:.3f}, {seconds:.0f} s, {size:.2f} MB")


def lone(older: str) -> None:
    scan = scan_of([prose_page(seed) for seed in range(PAGES)], 200)
    times: dict[str, list[float]] = {str(ARCHIVE): [], older: []}
    for _ in range(ROUNDS):
        for path in random.sample(list(times), 2):
            with private_server(Project(), [Archive.read(Path(path))]) as server:
                began = time.perf_counter()
                server.client.predict("ocr", scan)
                times[path].append(time.perf_counter() - began)
    ours, theirs = times.values()
    print(f"seconds: {min(ours):.1f}, and the older archive's {min(theirs):.1f}")
    print(f"speed over the older archive's: {paired_ratio(theirs, ours).describe('.2f')}")


def long() -> None:
    """Each page is a full sheet with three lines, so that 500 take minutes."""
    sheet = Image.new("L", (1240, 1754), "white")
    sheet.paste(prose_page(0).crop((0, 0, 420, 140)), (100, 100))
    for count in (50, 500):
        with tempfile.TemporaryDirectory() as work:
            (scan := Path(work, "scan.pdf")).write_bytes(scan_of([sheet] * count, 150))
            seconds, peak = _run([*_batch(scan), "--format", "pdf", "--documents", f"{work}/out"])
            print(f"{count} pages: {seconds:.0f} s, peak {peak >> 20:,} MiB")


def _batch(scan: Path) -> list[str]:
    out = str(scan.with_suffix(".jsonl"))
    return [sys.executable, "-m", "servekit", "batch", str(ARCHIVE), str(scan), "--out", out]


def _run(command: list[str]) -> tuple[float, int]:
    """Return the seconds that a command took, and the peak summed RSS of its processes."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{command[0]} exited with {process.returncode}")
    return time.perf_counter() - began, peak


if __name__ == "__main__":
    benchmarks: dict[str, Callable[..., None]]
    benchmarks = {each.__name__: each for each in (layer, ocrmypdf, lone, long)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    benchmarks[sys.argv[1]](*sys.argv[2:])
