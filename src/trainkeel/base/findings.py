"""Where a sample came from, and what the check has to say about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

_EXAMPLES = 3


@dataclass(frozen=True)
class Origin:
    """A file and a zero-based index in it. In a user's own loop: no file, and the id they gave."""

    file: str | None
    index: Any

    def __str__(self) -> str:
        return f"sample {self.index}" if self.file is None else f"{self.file}[{self.index}]"


@dataclass(frozen=True)
class Finding:
    """One fault or doubt in the data. With an `index` it is about a sample, else about the set."""

    code: str
    severity: Literal["error", "warning"]
    message: str
    file: str | None = None
    index: int | None = None

    @property
    def place(self) -> str:
        return self.file or "" if self.index is None else str(Origin(self.file, self.index))


def render(findings: Iterable[Finding]) -> str:
    """Findings as text: errors first, and a few lines for each code however often it occurs."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.code), []).append(finding)
    lines = []
    for (severity, code), alike in sorted(groups.items()):
        lines.append(f"{severity} {code}" + (f" ({len(alike):,} times)" if alike[1:] else ""))
        lines += [f"  {f.place}{': ' if f.place else ''}{f.message}" for f in alike[:_EXAMPLES]]
        if rest := alike[_EXAMPLES:]:
            places = ", ".join(f.place for f in rest[:_EXAMPLES] if f.place)
            more = ", ..." if rest[_EXAMPLES:] else ""
            lines.append(f"  and {len(rest):,} more (`check --json` lists all): {places}{more}")
    return "\n".join(lines)
