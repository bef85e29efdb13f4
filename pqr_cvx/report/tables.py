"""One table of text cells, rendered as plain text, HTML, Markdown or LaTeX."""

import html
import itertools
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pqr_cvx import arguments

STARS = {0.01: "***", 0.05: "**", 0.1: "*"}
STAR_NOTE = "* p < 0.1, ** p < 0.05, *** p < 0.01."
LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
    "²": r"\textsuperscript{2}",
    "−": "$-$",
}
# pdflatex reads accented letters, but neither Greek nor mathematical signs.
SYMBOLS = {
    "αβγδεζηθικλμ": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu",
    "νξπρστυφχψω": "nu xi pi rho sigma tau upsilon phi chi psi omega",
    "ΓΔΘΛΞΠΣΦΨΩ": "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega",
    "ℓ≤≥≠≈∞": "ell leq geq neq approx infty",
}
for _signs, _names in SYMBOLS.items():
    LATEX |= {sign: f"$\\{name}$" for sign, name in zip(_signs, _names.split(), strict=True)}
LATEX |= {chr(ord("₀") + k): f"$_{k}$" for k in range(10)}
NUMBER = re.compile(r"(\(?)(-?)(\d+\.\d+|\d+)(?:e([-+]\d+))?(\)?)(\**)")


def number(value: float, digits: int = 4) -> str:
    """Fixed decimals, or scientific notation where those would hide the value."""
    arguments.count("digits", digits, 0)
    if np.isnan(value):
        return "NaN"
    return (
        f"{value:.{digits}f}" if value == 0 or 10.0**-digits <= abs(value) < 1e9 else f"{value:.2e}"
    )


def _latex(cell: str) -> str:
    if found := NUMBER.fullmatch(cell):
        before, minus, digits, exponent, after, stars = found.groups()
        # Signs and stars hang outside the number, which keeps centred decimals in line.
        minus = minus and ("$-$" if before else r"\llap{$-$}")
        power = rf"$\times 10^{{{int(exponent)}}}$" if exponent else ""
        return before + minus + digits + power + after + (stars and rf"\rlap{{$^{{{stars}}}$}}")
    return "".join(LATEX.get(c, c) for c in cell)


def _markdown(cell: str) -> str:
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", html.escape(cell, quote=False)).replace("\n", " ")


@dataclass(frozen=True, repr=False)
class Table:
    """A finished table. It prints as text, shows as HTML in a notebook, and converts.

    Names are escaped for each format. The LaTeX needs ``\\usepackage{booktabs}``.

    >>> fit = pq.QuantReg("foodexp ~ income", engel).fit()
    >>> pq.table([fit]).to_latex().splitlines()[1]
    '\\\\toprule'
    """

    header: Sequence[Sequence[str]]  # equal neighbours in all but the last row are merged
    body: Sequence[Sequence[str]]
    footer: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    title: str = ""
    facts: Sequence[tuple[str, str]] = ()  # label and value, shown above the table

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, digits: int = 4, notes: Sequence[str] = ()) -> "Table":
        """A frame's columns, without its index, as a table. Missing values are blank."""

        def cell(value: object) -> str:
            if isinstance(value, float):
                return "" if np.isnan(value) else number(value, digits)
            return str(value)

        body = [[cell(value) for value in row] for row in frame.itertuples(index=False)]
        return cls([[str(name) for name in frame.columns]], body, notes=notes)

    def _spans(self) -> list[list[tuple[str, int]]]:
        upper = [[(k, len([*g])) for k, g in itertools.groupby(row)] for row in self.header[:-1]]
        return [*upper, [(cell, 1) for cell in self.header[-1]]]

    def _preamble(self) -> list[str]:
        return [line for line in (self.title, *(f"{k}: {v}" for k, v in self.facts)) if line]

    def to_text(self) -> str:
        """Plain text, with the decimals in line."""

        def padded(row: Sequence[str]) -> list[str]:  # room for stars keeps the decimals in line
            ends = [len(c) - len(c.rstrip("*)")) for c in row]
            return [row[0], *(c + " " * (3 - e) for c, e in zip(row[1:], ends[1:], strict=True))]

        header = [[c for text, n in row for c in [text, *[""] * (n - 1)]] for row in self._spans()]
        blocks = [[*map(padded, block)] for block in (header, self.body, self.footer) if block]
        widths = [max(map(len, column)) for column in zip(*itertools.chain(*blocks), strict=True)]
        rule = "-" * (sum(widths) + len(widths) - 1)
        pad = max((len(label) for label, _ in self.facts), default=0)
        lines = [self.title] * bool(self.title) + [f"{k:<{pad}}  {v}" for k, v in self.facts]
        for block in blocks:
            lines.append(rule)
            for row in block:
                cells = [c.rjust(w) for c, w in zip(row[1:], widths[1:], strict=True)]
                lines.append(" ".join([row[0].ljust(widths[0]), *cells]).rstrip())
        return "\n".join([*lines, rule, *self.notes])

    def to_html(self) -> str:
        """An HTML ``table``, between its title and its notes."""

        def row(cells: Sequence[tuple[str, int]], tag: str) -> str:
            align = ["left"] + ["center"] * len(cells)
            tags = (
                f'<{tag} colspan="{n}" style="text-align:{a}">{html.escape(text)}</{tag}>'
                for (text, n), a in zip(cells, align, strict=False)
            )
            return f"<tr>{''.join(tags)}</tr>\n"

        def paragraph(lines: Sequence[str]) -> str:
            return f"<p>{'<br>'.join(map(html.escape, lines))}</p>\n" if lines else ""

        head = "".join(row(cells, "th") for cells in self._spans())
        body, foot = (
            "".join(row([(c, 1) for c in r], "td") for r in b) for b in (self.body, self.footer)
        )
        table = (
            f"<table>\n<thead>\n{head}</thead>\n<tbody>\n{body}</tbody>\n"
            f'<tfoot style="border-top:1px solid">\n{foot}</tfoot>\n</table>\n'
        )
        return paragraph(self._preamble()) + table + paragraph(self.notes)

    def to_markdown(self) -> str:
        """A pipe table, between its title and its notes."""
        header = [", ".join(filter(None, column)) for column in zip(*self.header, strict=True)]
        rows = [[*map(_markdown, row)] for row in (header, *self.body, *self.footer)]
        rows.insert(1, [":--"] + ["--:"] * (len(header) - 1))
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([*map(_markdown, self._preamble()), table, *map(_markdown, self.notes)])

    def to_latex(self) -> str:
        """A booktabs ``tabular``, to be placed inside your own ``table`` environment."""
        width = len(self.header[0])

        def wide(lines: Sequence[str]) -> list[str]:
            parts = [part for line in lines for part in textwrap.wrap(line, 12 * width + 20)]
            return [rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_latex(p)}}} \\" for p in parts]

        starred = any(cell.endswith("*") for row in self.body for cell in row[1:])
        column = r"c@{\hspace{2.2em}}" if starred else "c"
        lines = [
            rf"\begin{{tabular}}{{l{column * (width - 1)}}}",
            *wide(self._preamble()),
            r"\toprule",
        ]
        for spans in self._spans()[:-1]:
            cells = [rf"\multicolumn{{{n}}}{{{column}}}{{{_latex(text)}}}" for text, n in spans]
            ends = itertools.accumulate(n for _, n in spans)
            rules = [
                rf"\cmidrule(lr){{{end - n + 1}-{end}}}"
                for (text, n), end in zip(spans, ends, strict=True)
                if text
            ]
            lines += [" & ".join(cells) + r" \\", " ".join(rules)]
        for block in filter(None, (self.header[-1:], self.body, self.footer)):
            lines += [" & ".join(map(_latex, row)) + r" \\" for row in block] + [r"\midrule"]
        return "\n".join([*lines[:-1], r"\bottomrule", *wide(self.notes), r"\end{tabular}", ""])

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        # These classes stop a notebook from reading "$" in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{self.to_html()}</div>'


def coefficient_rows(
    columns: Sequence[pd.DataFrame], terms: Mapping[str, str], digits: int, stars: bool
) -> list[list[str]]:
    """Estimates over their standard errors, from one tidy frame (indexed by term) per column."""
    cells, rows = [column.to_dict("index") for column in columns], []
    for term, label in terms.items():
        above, below = [label], [""]
        for entry in (column.get(term, {}) for column in cells):
            p, se = entry.get("p_value", np.nan), entry.get("std_error", np.nan)
            mark = next((mark for level, mark in STARS.items() if stars and p < level), "")
            above.append(number(entry["estimate"], digits) + mark if entry else "")
            below.append("" if np.isnan(se) else f"({number(se, digits)})")
        rows += [above, below] if any(below) else [above]
    return rows
