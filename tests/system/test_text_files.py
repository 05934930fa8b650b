"""Check that taut's text files have the same bytes on every system. Windows would write cp1252 and CRLF."""

import ast
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src/taut"


def missing_options(call):
    """Return the keywords that a call on a Path lacks, if it reads or writes text."""
    match call:
        case ast.Call(func=ast.Attribute(attr="write_text")):
            needed = {"encoding", "newline"}
        case ast.Call(func=ast.Attribute(attr="read_text"), args=[]):
            needed = {"encoding"}
        case ast.Call(func=ast.Attribute(attr="open"), args=[ast.Constant(str(mode)), *_]) if "b" not in mode:
            needed = {"encoding"} if mode == "r" else {"encoding", "newline"}
        case _:
            return set()
    return needed - {keyword.arg for keyword in call.keywords}


def test_every_text_file_names_its_encoding_and_its_newline():
    found = {
        f"{path.relative_to(SOURCES)}:{node.lineno}": sorted(missing)
        for path in SOURCES.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if (missing := missing_options(node))
    }
    assert found == {}, 'add encoding="utf-8" and newline="\\n"'
