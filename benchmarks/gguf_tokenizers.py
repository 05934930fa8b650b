"""Check the tokenizers that taut makes from llama.cpp's test vocabularies, against its expected ids and its program.

python benchmarks/gguf_tokenizers.py --llama-source llama.cpp --llama-programs peer/bin --text FILE
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import tokenizers

from taut.errors import ModelError
from taut.lm.models.gguf.metadata import Metadata
from taut.lm.models.gguf.reader import read_gguf
from taut.lm.models.gguf.tokenizer import Vocabulary

_SEPARATOR = "\n__ggml_vocab_test__\n"


def check(path: Path, programs: Path, text: str) -> bool:
    start = time.process_time()
    stored = read_gguf([path])
    parsed = time.process_time()
    try:
        vocabulary = Vocabulary(Metadata(stored, stored.values["general.architecture"]), sys.maxsize)
        described = json.dumps(vocabulary.as_tokenizer())
    except ModelError as problem:
        print(f"{path.stem:<28}refused: {str(problem).removeprefix(str(path)):.70}")
        return True
    made, tokenizer = time.process_time(), tokenizers.Tokenizer.from_str(described)
    if isinstance(tokenizer.normalizer, tokenizers.normalizers.NFC):
        tokenizer.normalizer = tokenizers.normalizers.Sequence([])  # The originals have NFC, and llama.cpp does not.
    cases = {}
    if (given := path.with_suffix(".gguf.inp")).exists():
        expected = path.with_suffix(".gguf.out").read_text().splitlines()
        texts = given.read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
        cases = {case: [*map(int, ids.split())] for case, ids in zip(texts, expected, strict=True)}
    wrong = [case for case, ids in cases.items() if tokenizer.encode(case, add_special_tokens=False).ids != ids]
    marks = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    text += "".join(f"{mark} a{mark}\nb " for mark in marks[:20])
    line = [programs / "llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    theirs = json.loads(subprocess.run(line, input=text.encode(), capture_output=True, check=True).stdout)
    same = tokenizer.encode(text).ids == theirs
    print(
        f"{path.stem:<28}{tokenizer.get_vocab_size():>7} tokens, parsed in {parsed - start:.2f} s and converted in "
        f"{made - parsed:.2f} s; {len(cases) - len(wrong)} of {len(cases)} cases; "
        f"{len(theirs):,} tokens of text {'the same' if same else 'DIFFER'} {wrong or ''}"
    )
    return same and not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--llama-source", "--llama-programs", "--text"):
        parser.add_argument(name, type=Path, required=True)
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")[:100_000]
    paths = sorted(arguments.llama_source.glob("models/ggml-vocab-*.gguf"))
    results = [check(path, arguments.llama_programs, text) for path in paths]
    sys.exit(not results or not all(results))


if __name__ == "__main__":
    main()
