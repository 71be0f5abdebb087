#!/usr/bin/env python3
"""Regenerates the tables and the charts of docs/performance.md and the README. Run it on a quiet machine.

Each table there follows a comment such as `<!-- table 2 of 5 runs: COMMAND -->`. This runs the
command that many times, and writes its second table with the median of each cell. A ratio also gets
its range. `<!-- first 3 rows of table ...` writes only those. Commands that draw a chart write it
themselves.
"""

import argparse
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "docs/performance.md", ROOT / "README.md"]
TABLE = r"(?:^\|.*\n)+"
MARK = r"<!-- (?:first (?P<rows>\d+) rows of )?table (?P<table>\d+) of (?P<runs>\d+) runs?: (?P<command>.+) -->"
MARKED = re.compile(rf"^(?P<mark>{MARK})\n\n?(?:{TABLE}\n?)?", re.M)
FIGURE = re.compile(r"([\d.]+) ?(ns|µs|ms|kB|MB)?")
SCALES = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "kB": 1e3, "MB": 1e6, None: 1}


def size(cell: str) -> float:
    figure = FIGURE.match(cell)
    if not figure:
        raise SystemExit(f"the runs disagree on {cell!r}, which is no figure")
    return float(figure[1]) * SCALES[figure[2]]


def median(cells: list[str]) -> str:
    """
    >>> median(["1.2 ms", "900.0 µs", "2.0 s"])
    '1.2 ms'
    >>> median(["3.1×", "2.6×", "10.0×"])
    '3.1× (2.6 to 10.0)'
    >>> median(["keylane", "keylane"])
    'keylane'
    """
    if len(set(cells)) == 1:
        return cells[0]
    cells = sorted(cells, key=size)
    middle = cells[len(cells) // 2]
    return f"{middle} ({cells[0][:-1]} to {cells[-1][:-1]})" if middle.endswith("×") else middle


def merge(tables: list[str]) -> str:
    r"""
    >>> print(merge([f"| Work | Time |\n|---|--:|\n| add | {n} ns |\n" for n in (9, 30, 10)]), end="")
    | Work | Time |
    |---|--:|
    | add | 10 ns |
    """
    lines = []
    for rows in zip(*(table.splitlines() for table in tables), strict=True):
        columns = zip(*(row.split("|")[1:-1] for row in rows), strict=True)
        cells = [median([cell.strip() for cell in column]) for column in columns]
        lines.append(rows[0] if len(lines) < 2 else f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def tables_of(command: str) -> list[str]:
    print(command, flush=True)
    run = subprocess.run(command.split(), cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return re.findall(TABLE, run.stdout, re.M)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="", help="only the commands that contain this")
    wanted = parser.parse_args().text
    marks = [marked for page in PAGES for marked in MARKED.finditer(page.read_text())]
    commands = {marked["command"]: int(marked["runs"]) for marked in marks}
    commands = {command: runs for command, runs in commands.items() if wanted in command}
    if not commands:
        parser.error(f"no table comes from a command that contains {wanted!r}")

    for command, runs in commands.items():
        outputs = [tables_of(command) for _ in range(runs)]

        def refill(marked: re.Match[str]) -> str:
            if marked["command"] != command:
                return marked[0]
            lines = merge([tables[int(marked["table"]) - 1] for tables in outputs]).splitlines(True)
            kept = lines[: 2 + int(marked["rows"])] if marked["rows"] else lines
            return f"{marked['mark']}\n\n{''.join(kept)}\n"

        for page in PAGES:
            page.write_text(MARKED.sub(refill, page.read_text()).rstrip() + "\n")


if __name__ == "__main__":
    main()
