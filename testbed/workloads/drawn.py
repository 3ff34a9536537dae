"""Tables that were printed for people: Markdown, and the formats of tabulate and pandas."""

import csv
import io
import re

_RULE = re.compile(r"[-=+|:~`\s\u2500-\u257f]+")
_COLUMN_RULE = re.compile(r" *(?:[-=]+ +){3,}[-=]+ *")
_EMPHASIS = re.compile(r"(\*\*|`)(.+)\1")


def is_rule(line: str) -> bool:
    return _RULE.fullmatch(line) is not None


def undraw(text: str) -> str:
    """Turn such a table into delimited text, line for line. Any other text stays as it is."""
    lines = text.split("\n")
    for number, line in enumerate(lines[:200]):
        if not all(word in line.lower() for word in ("layer", "byte")):
            continue
        below = lines[number + 1] if number + 1 < len(lines) else ""
        if _COLUMN_RULE.fullmatch(below):
            starts = [match.start() for match in re.finditer(r"[-=]+", below)][1:]
            table = ["" if is_rule(each) else _cut(each, starts) for each in lines[number:]]
        elif line.count(bar := max("|│┃║", key=line.count)) >= 3 and is_rule(below):
            bars = "|" if bar == "|" else "│┃║"  # a header's may be heavier than those of the rows
            table = ["" if is_rule(each) else _unbar(each, bars) for each in _without_prose(lines[number:], bars)]
        else:
            continue
        return "\n".join([*lines[:number], *table])
    return text


def _cut(line: str, starts: list[int]) -> str:
    """At the columns of the rule, unless wide letters or an edit have moved the cells."""
    if any(line[start - 1 : start].strip() for start in starts):
        return _join(re.split(r" {2,}", line.strip()))
    return _join([line[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True)])


def _without_prose(lines: list[str], bars: str) -> list[str]:
    """A document may go on after the empty line that follows its table's last row."""
    last = max(number for number, line in enumerate(lines) if any(bar in line for bar in bars))
    return lines[: next((number for number in range(last, len(lines)) if not lines[number].strip()), None)]


def _unbar(line: str, bars: str) -> str:
    cells = re.split(rf"(?<!\\)[{bars}]", line)
    return _join([_EMPHASIS.sub(r"\2", cell).replace("\\|", "|").replace("\\_", "_") for cell in cells])


def _join(cells: list[str]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="").writerow(cell.strip() for cell in cells)
    return text.getvalue()
