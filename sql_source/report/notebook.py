"""Results that show as a table in Jupyter."""

from __future__ import annotations

from sql_source.core.results import CheckResult, Validation
from sql_source.report.html import render


class ShownResult(CheckResult):
    def _repr_html_(self) -> str:
        return render("notebook_checks", headline="", checks=[self])


class ShownValidation(Validation):
    def _repr_html_(self) -> str:
        return render("notebook_checks", headline=repr(self).partition("\n")[0], checks=self.results)


def shown(validation: Validation) -> Validation:
    results = tuple(ShownResult(**vars(result)) for result in validation.results)
    return ShownValidation(validation.suite_name, results)
