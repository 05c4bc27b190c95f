"""This is what the reports of all commands have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from parity_tests.errors import PARITY
from parity_tests.output.text import one_line, printable
from parity_tests.protocol import wire


class BaseReport(ABC):
    """A command fills in what it found. The report is true only for a pass."""

    command: ClassVar[str]
    json_format: ClassVar[str]
    template: ClassVar[str]  # in templates/, if the command has --html

    @property
    @abstractmethod
    def exit_status(self) -> int:
        """It is 0 for a pass, 1 for a difference, and 2 if there is no verdict."""

    @abstractmethod
    def headline(self) -> str:
        """Returns the first part of the verdict, which starts with a word such as `PARITY:`."""

    @abstractmethod
    def limits(self) -> Sequence[str]:
        """Returns what was compared and what was not, which the verdict has in brackets."""

    @abstractmethod
    def paragraphs(self) -> Sequence[str]:
        """Returns what is printed before the verdict."""

    @abstractmethod
    def fields(self) -> Mapping[str, Any]:
        """Returns what the JSON has beside the verdict and the exit status."""

    def __bool__(self) -> bool:
        return self.exit_status == PARITY

    def __repr__(self) -> str:
        return f"<{self.verdict}>"

    @property
    def verdict(self) -> str:
        """This is the last line of the report. It also names all that was not compared."""
        limits = "; ".join(self.limits())
        return one_line(f"{self.headline()} ({limits})" if limits else self.headline())

    def require_parity(self) -> None:
        """Raises AssertionError, with the whole report, unless the verdict is a pass."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(f"\n{self.text()}")

    def text(self) -> str:
        """Returns all that the command prints."""
        return "\n\n".join(filter(None, [*self.paragraphs(), self.verdict]))

    def as_json(self) -> bytes:
        """Returns what `--json` writes. As in the protocol, inf and NaN are strings there."""
        head = {"format": self.json_format, "version": 1}
        verdict = {"verdict": self.verdict, "exit_status": self.exit_status}
        return msgspec.json.format(wire.encode({**head, **verdict, **self.fields()})) + b"\n"

    def as_page(self) -> bytes:
        """Returns what `--html` writes. Whatever a user's code said is escaped, and stays text."""
        import jinja2  # here, since most runs write no page

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("parity_tests.output"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        page = environment.get_template(self.template)
        return printable(
            page.render(report=self, command=self.command, verdict=self.verdict)
        ).encode()
