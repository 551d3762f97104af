"""Users' text in Markdown and LaTeX tables."""

from pneumo.reporting.latex import as_latex
from pneumo.reporting.tables import Table, as_markdown


def test_special_characters_are_escaped():
    table = Table(["a|b"], [["[x]_1 & $\\input{y}"]])
    assert as_markdown(table).splitlines()[::2] == [r"| a\|b |", r"| \[x\]\_1 \& \$\\input{y} |"]
    assert r"{[}x{]}\_1 \& \$\textbackslash{}input\{y\} \\" in as_latex(table)
