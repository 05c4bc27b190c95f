"""Self-contained HTML pages. Whatever a subject said is escaped, and so stays text."""

from typing import Any

from parity_tests.output.text import printable


def page(command: str, template: str, verdict: str, **values: Any) -> bytes:
    import jinja2  # here, since most checks write no page

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("parity_tests.output", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = environment.get_template(template).render(values, command=command, verdict=verdict)
    return printable(text).encode()
