"""Sphinx's settings for the site. `sphinx-build docs build/site` builds it."""

import sys

import grapery

project = "grapery"
release = grapery.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "cyclopts.ext.sphinx"]

myst_heading_anchors = 4  # so that a link to a heading is the same here as on a forge
suppress_warnings = ["misc.highlighting_failure"]  # there is no lexer for CSV

smartquotes = False  # it would turn the dashes of an option into one
default_role = "code"
add_module_names = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"grapery {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False

# These are attributes of the package, and autodoc must be able to import them under the names that users write.
for name in ("shocks", "bounds", "weighted"):
    sys.modules[f"grapery.{name}"] = getattr(grapery, name)
