"""Escaping a table's text for each format, so that a user's names stay text."""

import html
import re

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
    "²": r"\textsuperscript{2}",
    "−": "$-$",
}
# pdflatex reads accented letters, but neither Greek nor mathematical symbols.
SYMBOLS = {
    "αβγδεζηθικλμ": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu",
    "νξπρστυφχψω": "nu xi pi rho sigma tau upsilon phi chi psi omega",
    "ΓΔΘΛΞΠΣΦΨΩ": "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega",
    "ℓ≤≥≠≈∞": "ell leq geq neq approx infty",
}
for _symbols, _names in SYMBOLS.items():
    LATEX |= {sign: f"$\\{name}$" for sign, name in zip(_symbols, _names.split(), strict=True)}
LATEX |= {chr(ord("₀") + k): f"$_{k}$" for k in range(10)}
LATEX_ESCAPES = str.maketrans(LATEX)
# A printed number, in groups: "(", the minus sign, the digits, the exponent, ")" and the stars.
NUMBER = re.compile(r"(\(?)(-?)(\d+\.\d+|\d+)(?:e([-+]\d+))?(\)?)(\**)")
# With the line separators, and the code points that XML or UTF-8 cannot hold.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
DASHES = re.compile("-(?=-)")
MARKDOWN_ESCAPES = str.maketrans({sign: "\\" + sign for sign in "\\`*_[]|$~"})
# Where a backslash must go at the start of a paragraph: after the 1 of "1.", or before "-" or "#".
BLOCK_START = re.compile(r"\d+(?=[.)](?: |$))|(?=[-+#=:])")


def one_line(cell: str) -> str:
    """The text with a space for each line break, tab or other control character."""
    return cell if cell.isprintable() else CONTROL_CHARACTERS.sub(" ", cell)


def latex(cell: str) -> str:
    """A number, with a minus sign and superscript stars, or else escaped text."""
    if found := NUMBER.fullmatch(cell):
        before, minus, digits, exponent, after, stars = found.groups()
        # The sign and the stars take no width, so that a centred column's decimal points align.
        if minus:
            minus = "$-$" if before else r"\llap{$-$}"
        if stars:
            stars = rf"\rlap{{$^{{{stars}}}$}}"
        power = rf"$\times 10^{{{int(exponent)}}}$" if exponent else ""
        return before + minus + digits + power + after + stars
    return DASHES.sub("-{}", one_line(cell).translate(LATEX_ESCAPES))  # or -- would become a dash


def html_text(cell: str) -> str:
    """Text in which no character starts a tag or an entity."""
    return html.escape(one_line(cell))


def markdown(cell: str) -> str:
    """Text in which no character starts emphasis, a link, mathematics, HTML or a new cell."""
    return html.escape(one_line(cell), quote=False).translate(MARKDOWN_ESCAPES)


def markdown_paragraph(text: str) -> str:
    """As ``markdown``, and the text cannot be read as a heading, list, rule or code block."""
    escaped = markdown(text).strip()
    start = BLOCK_START.match(escaped)
    return f"{start[0]}\\{escaped[start.end() :]}" if start else escaped


def spreadsheet(cell: str) -> str:
    """The text, after an apostrophe if a spreadsheet would run it as a formula or misread it.

    A spreadsheet reads a number in parentheses, such as a standard error, as negative.
    """
    if found := NUMBER.fullmatch(cell):
        before, minus, _, _, after, stars = found.groups()
        misread = bool(before or (minus and (after or stars)))
    else:
        misread = cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{one_line(cell)}" if misread else one_line(cell)
