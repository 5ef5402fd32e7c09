"""A seeded table, and the forms in which people would keep it."""

import csv
import datetime
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd

NAMES = ["age", "dose mg", "ward", "seen", "cost", "outcome"]


def records(seed, count=40):
    generator = np.random.default_rng(seed)
    rows = [
        [
            int(generator.integers(18, 90)),
            round(float(generator.normal()), 2),
            str(generator.choice(["Zürich Süd", "east, upper", "None"])),
            datetime.date(2020, 1, 1) + datetime.timedelta(int(generator.integers(1000))),
            round(float(generator.uniform(0, 5000)), 1),
            ["ill", "well"][row % 2],
        ]
        for row in range(count)
    ]
    for row in rows:
        if generator.random() < 0.3:
            row[generator.integers(5)] = None
    return rows


def expected(rows):
    wards = sorted({row[2] for row in rows} - {None}, key=str.casefold)

    def number(cell):
        if isinstance(cell, datetime.date):
            return (cell - datetime.date(1970, 1, 1)).days
        return wards.index(cell) if isinstance(cell, str) else cell

    return np.array([[number(cell) for cell in row[:5]] for row in rows], dtype=float), wards


def messy_text(rows, seed):
    """The bytes of a file with a random mix of ordinary mess, and whether it has a header."""
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    separator, mark, header = pick(",", ";", "\t", "|", " "), pick(".", ","), pick(True, True, False)
    spaced = separator == " "
    gap = pick("?", "NA") if spaced else pick("?", "NA", "", " ", "n/a")
    dates = pick("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y", "%d %b %Y", "%Y-%m-%dT00:00:00Z")
    pad, case = ("" if spaced else pick("", " ")), pick(str, str.upper, str.title)
    grouped = pick("", ",")

    def spell(cell):
        if isinstance(cell, float):
            return format(cell, grouped).translate(str.maketrans(".,", ",." if mark == "," else ".,"))
        if isinstance(cell, datetime.date):
            return cell.strftime(dates)
        return gap if cell is None else pad + pick(str, case)(str(cell)) + pad

    table = [list(map(spell, row)) for row in ([NAMES] if header else []) + rows]
    if not spaced:
        for place in pick((), (0,), (3,), (6,), (0, 4, 8, 8)):
            table = [[*row[:place], "", *row[place:]] for row in table]
    width = len(table[0])
    for _ in range(pick(0, 3)):
        table.insert(generator.integers(len(table)), pick([], [] if spaced else [""] * width))
    title = pick([], [["Ward export"]], [["Ward export"], ["Printed", "2024-01-31"], []])
    padded = not spaced and pick(True, False)
    table = [row + [""] * (width - len(row)) * padded for row in title] + table
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=pick("\n", "\r\n", "\r")).writerows(table)
    content = text.getvalue().encode(pick("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"))
    return pick(bytes, gzip.compress)(content), header


def frame(rows):
    return pd.DataFrame(rows, columns=NAMES)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_text(folder, text, name="t.csv"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def lines(header, *columns, separator=","):
    rows = [separator.join(map(str, row)) for row in zip(*columns, strict=True)]
    return "\n".join([header, *rows] if header else rows) + "\n"
