"""Findings in words."""

from tune_magics import units
from tune_magics.specs.data import Finding, Problem


def place(problem: Problem) -> str:
    if problem.line is None:
        return problem.file or ""
    return f"{problem.file} line {problem.line:,}" if problem.file else f"line {problem.line:,}"


def headline(finding: Finding) -> str:
    """Such as `Empty answers (3 rows, first at line 7).`"""
    first = place(finding.examples[0]) if finding.examples and finding.examples[0].line is not None else ""
    where = (
        f" ({units.count(finding.count, 'row')}, {'first ' * (finding.count > 1)}at {first})" if first else ""
    )
    return f"{finding.title}{where}."
