"""Every name of Great Expectations that can be imported, as it spells them. `modules.py` serves these."""

from __future__ import annotations

from typing import Any

from sql_source.compat.gx import (
    actions,
    assets,
    batch,
    checkpoint,
    context,
    data_sources,
    errors,
    results,
    row_conditions,
    suite,
)
from sql_source.compat.gx import expectations as classes
from sql_source.core import errors as our_errors
from sql_source.explore import validator
from sql_source.explore.assets import request

get_context = context.get_context
AbstractDataContext = DataContext = context.GxContext

ExpectationSuite = suite.ExpectationSuite
Expectation = classes.GxExpectation
ExpectationConfiguration = classes.ExpectationConfiguration
FailureSeverity = classes.FailureSeverity
ResultFormat = classes.ResultFormat

Column = row_conditions.GxColumn
Condition = row_conditions.GxCondition
AndCondition = row_conditions.AndCondition
OrCondition = row_conditions.OrCondition
NullityCondition = row_conditions.NullityCondition
ComparisonCondition = row_conditions.ComparisonCondition
ColumnComparisonCondition = row_conditions.ColumnComparisonCondition

Datasource = SQLDatasource = SqliteDatasource = PostgresDatasource = data_sources.GxDataSource
PandasDatasource = PandasFilesystemDatasource = PandasS3Datasource = SparkDatasource = Datasource
DataAsset = TableAsset = QueryAsset = DataFrameAsset = assets.DataAsset
BatchDefinition = assets.BatchDefinition
Batch = batch.GxBatch
BatchRequest = RuntimeBatchRequest = request.BatchRequest
Validator = validator.Validator

ValidationDefinition = checkpoint.ValidationDefinition
Checkpoint = checkpoint.GxCheckpoint
CheckpointResult = checkpoint.GxCheckpointResult
ValidationResultIdentifier = checkpoint.ValidationResultIdentifier
RunIdentifier = results.RunIdentifier
ExpectationValidationResult = results.ExpectationValidationResult
ExpectationSuiteValidationResult = results.ExpectationSuiteValidationResult

ActionContext = actions.ActionContext
ValidationAction = actions.ValidationAction
SlackNotificationAction = actions.SlackNotificationAction
UpdateDataDocsAction = actions.UpdateDataDocsAction

GreatExpectationsError = TestConnectionError = our_errors.SqlSourceError
InvalidBatchRequestError = BuildBatchRequestError = our_errors.ConfigError
InvalidExpectationConfigurationError = InvalidExpectationKwargsError = our_errors.ConfigError
DataContextError = ResourceFreshnessAggregateError = errors.DataContextError
CheckpointNotFoundError = ExpectationSuiteNotFoundError = DatasourceNotFoundError = errors.NotFoundError
ValidationDefinitionNotFoundError = DataAssetNotFoundError = errors.NotFoundError
BatchDefinitionNotFoundError = errors.NotFoundError
NoAvailableBatchesError = errors.NoAvailableBatchesError
SuiteParameterError = errors.SuiteParameterError


class FileDataContext(context.GxContext):
    def __init__(
        self, context_root_dir: context.Folder = None, project_root_dir: context.Folder = None
    ) -> None:
        super().__init__(project_root_dir, "file", context_root_dir)


class EphemeralDataContext(context.GxContext):
    def __init__(self) -> None:
        super().__init__(mode="ephemeral")


_LEFT_OUT = {
    actions.OWN_ACTION: "EmailAction MicrosoftTeamsNotificationAction OpsgenieAlertAction "
    "PagerdutyAlertAction SNSNotificationAction APINotificationAction",
    "Write the rule with register_expectation, which also makes a class for it.": "BatchExpectation "
    "ColumnMapExpectation ColumnAggregateExpectation ColumnPairMapExpectation MulticolumnMapExpectation "
    "QueryExpectation",
    "Use get_context(), which needs no configuration.": "CloudDataContext BaseDataContext DataContextConfig "
    "InMemoryStoreBackendDefaults FilesystemStoreBackendDefaults",
    "Use Checkpoint, or context.add_or_update_checkpoint.": "SimpleCheckpoint",
    "Use ExpectSelectColumnValuesToBeUniqueWithinRecord.": "ExpectMulticolumnValuesToBeUnique",
}
globals().update(
    (name, errors.left_out_class(name, advice))
    for advice, names in _LEFT_OUT.items()
    for name in names.split()
)


def __getattr__(name: str) -> Any:
    if name.startswith(("Expect", "Unexpected")):
        return getattr(classes, name)
    raise AttributeError(name)
