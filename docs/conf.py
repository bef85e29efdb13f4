"""Sphinx settings. From the repository's root: ``sphinx-build -W -c docs . build/site``.

The sources start at the root so that one relative link works in the repository and on the site.
"""

import re
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref

import pqr_cvx as pq

HERE = Path(__file__).parent

project = "pqr_cvx"
copyright = "2027, the pqr_cvx developers"
release = pq.__version__

extensions = [
    "myst_nb",
    "sphinx.ext.autosummary",
    "sphinx.ext.mathjax",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx-mathjax-offline",
]
root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/*.ipynb", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "build", "docs/_templates", "**/.ipynb_checkpoints"]
templates_path = [str(HERE / "_templates")]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"

smartquotes = False  # an option such as "auto" must keep its straight quotes
autodoc_typehints = "none"
napoleon_use_param = False
toc_object_entries_show_parents = "hide"
autosummary_filename_map = {"pqr_cvx.table": "pqr_cvx.table-function"}  # Table differs only in case
# The reference leaves out the constructors and members that only the library's own layers call.
autosummary_context = {
    "internal_constructors": (
        "Choice",
        "Panel",
        "Path",
        "Result",
        "Simulation",
        "Stats",
        "Sweep",
        "Table",
        "Variables",
    ),
    "only_members": {
        "Penalty": "expression, bound",
        "Loss": "expression, estimand",
        "Estimator": "estimate, solve, influence, jackknifed, fit, panel",
        "Estimate": "coef, effects, fitted, matrix, reported, residuals",
        "Panel": "X, column, entities, entity, individuals, keep, means, n_entities, per_entity, "
        "period, place, sums, terms, with_block, with_design, with_outcome, within",
    },
    "internal_members": "bias_correction, block, can_batch, estimate, facts, has_effects, "
    "influence, jackknifed, matrices, notes, on, own_reference, program, refitter, replace, "
    "resampled, result_type, solve, solves_one_program, tested_quantiles, uncertainty, "
    "weights_are_copies, with_data, zero_levels",
}

html_theme = "pydata_sphinx_theme"
html_title = f"pqr_cvx {release}"
html_copy_source = False
html_search_scorer = str(HERE / "search.js")
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_theme_options = {"header_links_before_dropdown": 6, "navbar_align": "left"}
html_sidebars = {"docs/index": []}

# What the manual's examples call an instance of each class.
INSTANCES = {
    "fit": "Result",
    "model": "PanelQR",
    "choice": "Choice",
    "path": "Path",
    "panel": "Panel",
    "study": "simulate.Simulation",
    "self": "Estimator",
}
LINKS = (nodes.reference, nodes.title, pending_xref)  # code inside these is left as it is


def link_public_names(app, doctree):
    """Link inline code such as ``L1(0.5)`` or ``fit.predict`` to its entry in the reference."""
    for code in list(doctree.findall(nodes.literal)):
        found = re.fullmatch(r"(?:pq\.)?(\w+)(\.[\w.]+)?(\(.*\))?", code.astext())
        if not found or any(isinstance(node, LINKS) for node in (code.parent, code.parent.parent)):
            continue
        head, rest = found[1], found[2] or ""
        if rest and not code.astext().startswith("pq."):
            head = INSTANCES.get(head, head)
        elif head.islower() and not code.astext().startswith("pq."):
            continue  # a bare `select` or `plot` may be a function or a method
        link = pending_xref(refdomain="py", reftype="obj", reftarget=f"pqr_cvx.{head}{rest}")
        code.replace_self(link)
        link.append(code)


def setup(app):
    app.connect("doctree-read", link_public_names)
