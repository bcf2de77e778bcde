"""Reruns the measurements of large texts in docs/benchmarks.md. Run it on an idle Linux machine.

Each row is one whole process. `ngrams` and `prepare` start from an empty cache.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run_folder import RunFolder

HELDOUT = [sys.executable, "-m", "heldout"]
GENERATOR = [sys.executable, str(Path(__file__).with_name("stand_in_text.py"))]
WORDS_MB = 108  # 20 million words
# The sizes of text8 and WikiText-103 in megabytes, and a gigabyte.
PREPARED = {100: ["char", "word", "bpe"], 540: ["char", "word", "bpe"], 1000: ["bpe"]}


class Benchmark:
    def __init__(self, scratch: Path, source: Path | None, kenlm: Path | None) -> None:
        self.scratch, self.source, self.kenlm = scratch, source, kenlm

    def text(self, megabytes: int) -> Path:
        """Return a stand-in text. Another process writes it, since a child inherits our peak."""
        path = self.scratch / f"{megabytes}MB.txt"
        if path.exists():
            return path
        if self.source:
            with self.source.open("rb") as source, path.open("wb") as file:
                file.writelines(source.read(10**6) for _ in range(megabytes))
                file.write(source.readline())
        else:
            subprocess.run([*GENERATOR, str(megabytes), str(path)], check=True)
        return path

    def measure(self, name: str, command: list[str], cold: bool = True) -> None:
        """Print a command's times, its peak memory, and the peak that is not mapped from files."""
        cache, log = self.scratch / "cache", self.scratch / "log"
        if cold:
            shutil.rmtree(cache, ignore_errors=True)
        environment, start = os.environ | {"HELDOUT_CACHE": str(cache)}, time.perf_counter()
        private_kb = [0]
        with (
            log.open("w") as output,
            subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
        ):
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                status = Path(f"/proc/{process.pid}/status").read_text()
                private_kb += map(int, re.findall(r"RssAnon:\s+(\d+)", status))
                time.sleep(0.02)
        seconds, (_, code, usage) = time.perf_counter() - start, ended
        if code:
            sys.exit(f"{name} failed:\n{log.read_text()[-2000:]}")
        print(
            f"{name:44}{seconds:9.1f}{usage.ru_utime + usage.ru_stime:9.1f}"
            f"{usage.ru_maxrss * 1.024e-3:9.0f}{max(private_kb) * 1.024e-3:12.0f}",
            flush=True,
        )

    def train(self, name: str, *overrides: str, cold: bool = True) -> float:
        run = RunFolder(self.scratch / "run")
        shutil.rmtree(run.folder, ignore_errors=True)
        self.measure(name, [*HELDOUT, "train", *overrides, f"out={run.folder}"], cold)
        return float(run.validation()["perplexity"])

    def ngrams(self) -> None:
        validation = self.scratch / "validation.txt"
        subprocess.run([*GENERATOR, "1", str(validation), "--seed", "1"], check=True)
        model = ["data=custom", f"data.validation={validation}", "model=ngram"]
        model.append("data.score_repeats=true")  # as KenLM does
        self.train("char 7-gram, 100 MB", *model, f"data.path={self.text(100)}", "model.order=7")
        text = self.text(WORDS_MB)
        words = [*model, f"data.path={text}", "tokenizer=word", "model.order=5"]
        print(f"  perplexity {self.train('word 5-gram, 20 million words', *words):.3f}")
        if self.kenlm:
            arpa = str(self.scratch / "model.arpa")
            lmplz = [str(self.kenlm / "lmplz"), "-o", "5", "-S", "2G", "-T", f"{self.scratch}/"]
            self.measure("lmplz -o 5 -S 2G", [*lmplz, "--text", str(text), "--arpa", arpa])
            with validation.open() as file:
                query = [str(self.kenlm / "query"), "-v", "summary", arpa]
                found = subprocess.run(query, stdin=file, capture_output=True, check=True)
            print(f"  perplexity {float(found.stdout.split()[3]):.3f}")

    def prepare(self) -> None:
        for megabytes, tokenizers in PREPARED.items():
            for kind in tokenizers:
                data = ["data=custom", f"data.path={self.text(megabytes)}", f"tokenizer={kind}"]
                self.measure(f"data, {megabytes} MB, {kind}", [*HELDOUT, "data", *data])

    def memory(self) -> None:
        for megabytes in (10, 100, 1000):
            data = ["data=custom", f"data.path={self.text(megabytes)}"]
            self.train(f"50 steps of a net, {megabytes} MB", *data, "trainer.max_steps=50")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["ngrams", "prepare", "memory"])
    parser.add_argument("--kenlm", type=Path, help="the folder that holds lmplz and query")
    parser.add_argument("--text", type=Path, help="1000 MB from stand_in_text.py, to save time")
    options = parser.parse_args()
    print(f"{'':44}{'seconds':>9}{'CPU s':>9}{'peak MB':>9}{'private MB':>12}")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), options.text, options.kenlm)
        for part in options.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
