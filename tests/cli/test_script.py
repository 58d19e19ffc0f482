import pytest

from sql_source.cli.script import can_import, pipeline_names

SOURCE = "def source():\n    return 1\n"
GUARD = 'if __name__ == "__main__":\n    pipeline.run(source())\n'


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('pipeline = dlt.pipeline("shop", destination="duckdb")', ["shop"]),
        ('dlt.pipeline("demo" if IS_DEMO else "real")', ["demo", "real"]),
        ("# dlt.pipeline(\"old\")\ndlt.pipeline(\n    'shop',\n)", ["shop"]),
        ('def load():\n    pipeline = dlt.pipeline("shop")\n    half written (', ["shop"]),
        ("dlt.pipeline(NAME)", []),
    ],
)
def test_the_name_of_a_scripts_pipeline(tmp_path, text, names):
    (script := tmp_path / "script.py").write_text(text)
    assert pipeline_names(script) == names


@pytest.mark.parametrize(
    ("text", "is_safe"),
    [
        (SOURCE, True),
        (SOURCE + GUARD, True),
        (SOURCE + "pipeline.run(source())", False),
        ("def source(url):\n    return 1\n" + GUARD, False),
        (f'"""\n{SOURCE}"""\n{GUARD}', False),
    ],
)
def test_only_a_script_that_will_not_load_is_imported(tmp_path, text, is_safe):
    (script := tmp_path / "script.py").write_text(text)
    assert can_import(script) is is_safe
