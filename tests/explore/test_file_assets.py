"""Files as assets, with the configurations that Great Expectations' guide works through."""

from pathlib import Path

import boto3
import pytest

import sql_source as gx
from sql_source.core.errors import ConfigError, SourceError

ALPHA = r"""
default_regex:
assets:
    alpha:
      pattern: alpha-(.*)\.csv
      group_names:
        - index
"""
ON_DISK = "class_name: ConfiguredAssetFilesystemDataConnector\nbase_directory: "


def save(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"id,file\n1,{Path(name).name}\n")


def files(source):
    return {
        name: [batch.file for batch in source.get_asset(name).batches()] for name in source.get_asset_names()
    }


def test_one_asset_and_a_batch_by_its_identifier(context, capsys):
    save(*(f"test/alpha-{n}.csv" for n in (1, 2, 10)), "test/alpha-2.csv.bak", "test/.hidden")
    connector = f"{ON_DISK}test/{ALPHA}".replace("\n", "\n      ")
    context.test_yaml_config(f"""
my_data_source:
  class_name: Datasource
  execution_engine:
    class_name: PandasExecutionEngine
  data_connectors:
    files:
      {connector}""")
    report = capsys.readouterr().out
    assert "alpha (3 of 3): ['alpha-1.csv', 'alpha-2.csv', 'alpha-10.csv']" in report
    assert "Unmatched data_references (1 of 1): ['alpha-2.csv.bak']" in report
    request = {
        "datasource_name": "my_data_source",
        "data_connector_name": "files",
        "data_asset_name": "alpha",
    }
    assert context.get_batch(**request, batch_identifiers={"index": "2"}).head()["file"][0] == "alpha-2.csv"
    with pytest.raises(ConfigError, match=r"no batch with .'index': '7'"):
        context.get_validator(**request, batch_identifiers={"index": "7"})


def test_a_pattern_that_matches_nothing(context, capsys):
    save("test/alpha-1.csv")
    context.test_yaml_config(f"{ON_DISK}test/{ALPHA.replace('alpha-', 'beta-')}", name="mine")
    assert (
        "alpha (0 of 0): []\nUnmatched data_references (1 of 1): ['alpha-1.csv']" in capsys.readouterr().out
    )


def test_more_names_than_groups(context):
    save("data/alpha-2020-01-02.csv", "data/beta-2020-01-03.csv")
    source = context.test_yaml_config(rf"""{ON_DISK}data/
assets:
    alpha:
        group_names: [name, year, month, day]
        pattern: alpha-(\d{{4}})-(\d{{2}})-(\d{{2}})\.csv
""")
    (batch,) = source.get_asset("alpha").batches(month=1)
    assert batch.identifiers == {"year": "2020", "month": "01", "day": "02"}


def test_assets_in_folders_override_the_default_regex(context):
    save("dir/A/A-1.csv", "dir/B/B-1.txt", "dir/C/C-2017.csv", "dir/C/old/C-2016.csv")
    source = context.test_yaml_config(rf"""{ON_DISK}dir/
module_name: great_expectations.datasource.data_connector
assets:
    A:
        base_directory: A/
    B:
        base_directory: B/
        pattern: (.*)-(.*)\.txt
        group_names: [part_1, part_2]
    C:
        glob_directive: "*"
        base_directory: C/
default_regex:
    pattern: (.*)-(.*)\.csv
    group_names: [part_1, part_2]
""")
    assert files(source) == {"A": ["A-1.csv"], "B": ["B-1.txt"], "C": ["C-2017.csv"]}


@pytest.mark.parametrize("absolute", [False, True])
def test_fewer_names_than_groups_and_folders_that_repeat_the_base(context, project, absolute):
    save("base/alpha/go/here/alpha-202001.csv", "base/beta_here/beta-202001.txt", "base/gamma-202001.csv")
    source = context.test_yaml_config(rf"""{ON_DISK}{project / "base" if absolute else "base/"}
default_regex:
    pattern: ^(.+)-(\d{{4}})(\d{{2}})\.(csv|txt)$
    group_names: [data_asset_name, year_dir, month_dir]
assets:
    alpha:
        base_directory: base/alpha/go/here/
        glob_directive: "*.csv"
    beta:
        base_directory: base/beta_here/
        glob_directive: "*.txt"
    gamma:
        glob_directive: "*.csv"
""")
    assert files(source) == {
        "alpha": ["alpha-202001.csv"],
        "beta": ["beta-202001.txt"],
        "gamma": ["gamma-202001.csv"],
    }


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["data_asset_name", "n"], {"a": ["a-2.csv", "a-1.csv"], "b": ["b-1.csv"]}),
        (["letter", "n"], {"DEFAULT_ASSET_NAME": ["a-2.csv", "a-1.csv", "b-1.csv"]}),
    ],
)
def test_inferred_assets(context, names, expected):
    save("in/a-1.csv", "in/a-2.csv", "in/b-1.csv")
    connector = {
        "class_name": "InferredAssetFilesystemDataConnector",
        "base_directory": "in",
        "default_regex": {"pattern": r"(\w)-(\d)", "group_names": names},
        "sorters": [{"class_name": "NumericSorter", "name": "n", "orderby": "desc"}],
    }
    context.add_datasource("drop", data_connectors={"c": connector})
    assert files(gx.get_context().get_datasource("drop")) == expected


def test_the_short_way_from_another_working_directory(context, project, monkeypatch):
    save("in/zones.csv", "in/trips/2020/1.csv", "in/trips/2021/1.csv", "in/notes.docx")
    context.add_files("drop", "in").add_file_asset("yearly", r"trips/(?P<year>\d+)/.*", dtype={"id": str})
    monkeypatch.chdir(project / ".dlt")
    source = gx.get_context().get_datasource("drop")
    trips = ["trips/2020/1.csv", "trips/2021/1.csv"]
    assert files(source) == {"trips": trips, "yearly": trips, "zones": ["zones.csv"]}
    assert source.unmatched() == ["notes.docx"]
    assert list(gx.Validator(source.get_asset("yearly")).head()["id"]) == ["1", "1"]


def test_s3(context, s3, capsys):
    bucket, client = s3.removeprefix("s3://"), boto3.Session().client("s3")
    for key in ("in/alpha-1.csv", "in/alpha-2.csv", "in/other.csv", "elsewhere/alpha-3.csv"):
        client.put_object(Bucket=bucket, Key=key, Body=f"key\n{key}\n".encode())
    client.close()
    on_s3 = f"class_name: ConfiguredAssetS3DataConnector\nbucket: {bucket}\nprefix: in"
    for pattern in ("alpha-", "in/alpha-"):
        source = context.test_yaml_config(on_s3 + ALPHA.replace("alpha-", pattern))
        assert files(source) == {"alpha": ["alpha-1.csv", "alpha-2.csv"]}
        assert "Unmatched data_references (1 of 1): ['other.csv']" in capsys.readouterr().out
    assert source.get_asset("alpha").batches(index=2)[0].head()["key"][0] == "in/alpha-2.csv"
    assert gx.Validator(f"{s3}/in/other.csv").expect_table_row_count_to_equal(1).success
    assert context.add_files("emptied", f"{s3}/out").get_asset_names() == []
    with pytest.raises(SourceError, match="no such bucket"):
        context.add_files("lost", f"{s3}-not/in").get_asset_names()


def test_mistakes_are_named(context):
    save("in/a.csv")
    with pytest.raises(SourceError, match=r"Could not list nowhere.*Check the path"):
        context.add_files("lost", "nowhere").get_asset_names()
    source = context.add_files("drop", "in")
    with pytest.raises(ConfigError, match="use glob"):
        source.add_file_asset("a", "*.csv")
    with pytest.raises(ConfigError, match="Did you mean 'encoding'"):
        source.add_file_asset("a", encodng="utf-16")
