"""Renders the self-contained HTML pages. Templates extend base.html."""

from pathlib import Path
from typing import Any

import jinja2

from specrl.reports.charts import heat_map, line_chart


def render(template_name: str, **values: Any) -> str:
    """Render a template. Everything but a chart is escaped, and an undefined variable is an error."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(line_chart=line_chart, heat_map=heat_map)
    return environment.get_template(template_name).render(**values)
