"""The two notebooks, from templates in which `# %%` starts a cell and `# %% [markdown]` one of prose."""

from __future__ import annotations

import json
import re
from typing import Any

from sql_source.cli.explore import suite_file
from sql_source.cli.init.project import Project
from sql_source.cli.init.questions import Answers
from sql_source.explore.context import DataContext

_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def texts(project: Project, answers: Answers, table: str | None) -> dict[str, str]:
    values = {
        **vars(answers),
        "is_demo": answers.name not in DataContext(project.folder).list_datasource_names(),
        "table": table,
        "suite": table and suite_file(project.config, table).stem,
    }
    names = ("create_expectations", "integrate_validation_into_pipeline")
    return {name: _notebook(project.render(name, **values)) for name in names}


def _notebook(text: str) -> str:
    cells = []
    for number, cell in enumerate(re.split(r"^# %%", text, flags=re.MULTILINE)[1:]):
        kind, _, source = cell.partition("\n")
        code: dict[str, Any] = {"cell_type": "code", "execution_count": None, "outputs": []}
        common: dict[str, Any] = {
            "id": f"cell-{number}",
            "metadata": {},
            "source": source.strip().splitlines(keepends=True),
        }
        cells.append(({"cell_type": "markdown"} if kind else code) | common)
    notebook = {"cells": cells, "metadata": {"kernelspec": _KERNEL}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
