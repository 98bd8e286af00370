"""Turns the C, C++ and diff blocks of the docs into files that tests include.

    snippets.py SOURCE OUTPUT   writes the files
    snippets.py SOURCE          fails if no test includes some block, or a port is not as long as its page says

A block is named after its page and heading: `docs/cpp/stream_0`, `docs/cpp/top` before the first subheading, and
`docs/cpp/top_2` for a second block there. NAME.h has its #include lines and its definitions of functions and classes,
for file scope. NAME.inc has the rest. Of a diff, both have the lines that it adds to the files that are not CMake's.

A port is a diff, or a block that follows the words "N changed lines". A line that replaces another counts once.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

LONGEST_PORT = 10
Lines = list[tuple[int, str]]
PIECE = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$|^##+ (?P<heading>[^\n]*)", re.MULTILINE | re.DOTALL)
DEFINITION = re.compile(r"(struct|class|template)\b.*[^;]$|(?!(if|for|while|switch)\b)\w[^=;\[]*\) \{$")


def added_code(diff: Lines) -> Lines:
    added, is_code = [], True
    for number, line in diff:
        if line.startswith("+++"):
            is_code = "CMakeLists.txt" not in line
        elif line.startswith("+") and is_code:
            added.append((number, line[1:]))
    return added


def pages(source: Path) -> list[Path]:
    return [source / "README.md", *sorted(source.glob("docs/*.md"))]


def blocks(source: Path) -> Iterator[tuple[str, Path, Lines]]:
    for page in pages(source):
        text, heading = page.read_text(encoding="utf-8"), "top"
        seen: Counter[str] = Counter()
        for piece in PIECE.finditer(text):
            if piece["heading"]:
                heading = "_".join(re.findall(r"[a-z0-9]+", piece["heading"].lower()))
            elif piece["language"] in ("c", "cpp", "diff"):
                seen[heading] += 1
                name = f"docs/{page.stem}/{heading}" + (f"_{seen[heading]}" if seen[heading] > 1 else "")
                lines = list(enumerate(piece["code"].splitlines(), text.count("\n", 0, piece.start()) + 2))
                yield name, page, added_code(lines) if piece["language"] == "diff" else lines


def split(lines: Lines) -> dict[str, Lines]:
    parts: dict[str, Lines] = {".h": [], ".inc": []}
    in_definition = False
    for number, line in lines:
        in_definition = in_definition or bool(DEFINITION.match(line))
        parts[".h" if in_definition or re.match(r"# *include", line) else ".inc"].append((number, line))
        in_definition = in_definition and not line.startswith("}")
    return parts


def write(source: Path, output: Path) -> None:
    stale = set(output.glob("docs/*/*"))
    for name, page, lines in blocks(source):
        for suffix, part in split(lines).items():
            path = output / (name + suffix)
            # The compiler's messages then name the page.
            text = "".join(f'#line {number} "{page}"\n{line}\n' for number, line in part)
            stale.discard(path)
            # An unchanged file keeps its date, so that nothing is compiled again.
            if not path.exists() or path.read_text(encoding="utf-8") != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
    for path in stale:
        path.unlink()


def untested(source: Path) -> list[str]:
    tests = [path for path in source.glob("tests/**/*") if path.suffix in (".c", ".cpp", ".cu", ".hpp")]
    included = {name for test in tests for name in re.findall(r'#include "(docs/.*)"', test.read_text("utf-8"))}
    return [
        f'{page.name}:{part[0][0]}: no test has #include "{name}{suffix}"'
        for name, page, lines in blocks(source)
        for suffix, part in split(lines).items()
        if any(line.strip() for _, line in part) and name + suffix not in included
    ]


def changed_lines(language: str, code: str) -> int:
    if language != "diff":
        return sum(1 for line in code.splitlines() if line.strip())
    signs = "".join(line[:1] if line and not line.startswith("+++") else " " for line in code.splitlines())
    return sum(max(run.count("+"), run.count("-")) for run in signs.split())


def miscounted(source: Path) -> Iterator[str]:
    for page in pages(source):
        text = page.read_text(encoding="utf-8")
        for piece in PIECE.finditer(text):
            paragraph = text[: piece.start()].rstrip().rpartition("\n\n")[2]
            claim = re.search(r"(\d+)\s+changed\s+lines", paragraph)
            if piece["code"] and (claim or piece["language"] == "diff"):
                count = changed_lines(piece["language"], piece["code"])
                if not claim or int(claim[1]) != count or count > LONGEST_PORT:
                    yield f"{page.name}: a port has {count} changed lines. Say so, and keep it within {LONGEST_PORT}."


if __name__ == "__main__":
    if len(sys.argv) == 3:
        write(Path(sys.argv[1]), Path(sys.argv[2]))
    else:
        root = Path(sys.argv[1])
        sys.exit("\n".join([*untested(root), *miscounted(root)]) or 0)
