"""What `tnn.check` returns."""

from tnn._errors import printable
from tnn._text_table import paragraph

_MOST_FINDINGS = 4


class CheckReport:
    """What `tnn.check` found. Print it for all of it; it is true if every check passed."""

    def __init__(self, title: str) -> None:
        self.failures: list[str] = []
        """One text for each check that failed, with the layer or pass at fault."""
        self.warnings: list[str] = []
        """What is no error but may be a mistake, such as a parameter that gets no gradient."""
        self._lines = paragraph(title)
        self._sections: list[list[str]] = []

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        warnings = [line for warning in self.warnings for line in paragraph(f"Warning: {warning}", "", "  ")]
        verdict = ["No check failed." if self.ok else f"Checks that failed: {len(self.failures)}."]
        return "\n\n".join("\n".join(lines) for lines in (self._lines, *self._sections, warnings, verdict) if lines)

    __repr__ = __str__

    def _add(self, name: str, findings: list[str], blame: list[str]) -> None:
        self._lines += paragraph(f"{'FAILED' if findings else 'ok':<8} {name}", "  ")
        if findings:
            more = [f"and {len(findings) - _MOST_FINDINGS} more"] * (len(findings) > _MOST_FINDINGS)
            details = [*findings[:_MOST_FINDINGS], *more, *blame]
            self._lines += [line for detail in details for line in paragraph(detail, " " * 11, " " * 13)]
            self.failures.append(printable(f"{name}: {'; '.join(details)}"))

    def _skip(self, name: str, reason: str) -> None:
        self._lines += paragraph(f"skipped  {name}: {reason}", "  ", " " * 11)
