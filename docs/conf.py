"""Sphinx's settings for the manual. `development.md` says how to build it."""

import re

from sphinx.addnodes import desc_signature
from sphinx.application import Sphinx
from sphinx.domains.python import PyObject, PythonDomain

import jaxvars

project = "jaxvars"
release = jaxvars.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4  # The anchors that code hosts make, so that one link serves both.

# Docstrings mark code with single backticks, as Markdown does.
default_role = "literal"
smartquotes_action = "D"  # Dashes only, since a quoted word is often a Python string.
autodoc_default_options = {
    "members": True,
    "special-members": "__call__",
    # Inherited members are shown, except for those that come from these classes.
    "inherited-members": "object, BaseException, Mapping, dict, str, tuple",
}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 140  # Types count by their full paths, though shown short.
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"jaxvars {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
html_domain_indices = False


def use_readme_as_front_page(app: Sphinx, page: str, source: list[str]) -> None:
    """Put the README's text on the front page, and send links to the README there."""
    if page != "index":
        source[0] = source[0].replace("](../README.md", "](index.md")
        return
    readme = app.srcdir.parent / "README.md"
    app.env.note_dependency(readme)
    # Its relative links start from the repository's root, and must now start from `docs/`.
    text = re.sub(r"\]\((?=[\w./-]+[#)])", "](../", readme.read_text(encoding="utf-8"))
    source[0] = f"{text.replace('](../docs/', '](')}\n{source[0]}"


def offer_as_files(app: Sphinx, page: str, source: list[str]) -> None:
    """The changelog and the benchmarks' tables are no pages of the site, so link them as files."""
    for path in ("../CHANGELOG.md", "../benchmarks/README.md"):
        source[0] = source[0].replace(f"]({path})", f"](path:{path})")


#: Classes that jaxvars makes for its users. Their constructors take private objects.
NEVER_CONSTRUCTED = (
    "Deferred Export FlaxModel PerReplica Progress Recording ReplicaContext Skipped State Strategy "
    "Transformed Variable"
).split()


def hide_constructor(app: Sphinx, kind: str, name: str, *_: object) -> tuple[str, str] | None:
    return ("", "") if name.rpartition(".")[2] in NEVER_CONSTRUCTED else None


def without_private_module(directive: type[PyObject]) -> type[PyObject]:
    """List a class that users cannot import as `Transformed`, and not under its module's path."""

    class Directive(directive):
        def handle_signature(self, signature: str, node: desc_signature) -> tuple[str, str]:
            module = self.options.get("module", "")
            if "._" in module:
                self.options["module"] = ""
                if self.objtype == "class":  # Annotations still link to it by its full path.
                    self.options["canonical"] = f"{module}.{signature.partition('(')[0]}"
            return super().handle_signature(signature, node)

    return Directive


def setup(app: Sphinx) -> None:
    app.connect("source-read", use_readme_as_front_page)
    app.connect("source-read", offer_as_files)
    app.connect("autodoc-process-signature", hide_constructor)
    for kind in ("class", "method", "property", "attribute"):
        directive = without_private_module(PythonDomain.directives[kind])
        app.add_directive_to_domain("py", kind, directive, override=True)
