config_version: 4.0
config_variables_file_path: uncommitted/config_variables.yml
plugins_directory: plugins/
stores:
  expectations_store:
    class_name: ExpectationsStore
    store_backend:
      class_name: TupleFilesystemStoreBackend
      base_directory: expectations/
  validation_results_store:
    class_name: ValidationResultsStore
    store_backend:
      class_name: TupleFilesystemStoreBackend
      base_directory: uncommitted/validations/
  checkpoint_store:
    class_name: CheckpointStore
    store_backend:
      class_name: TupleFilesystemStoreBackend
      suppress_store_backend_id: true
      base_directory: checkpoints/
  validation_definition_store:
    class_name: ValidationDefinitionStore
    store_backend:
      class_name: TupleFilesystemStoreBackend
      base_directory: validation_definitions/
expectations_store_name: expectations_store
validation_results_store_name: validation_results_store
checkpoint_store_name: checkpoint_store
data_docs_sites:
  local_site:
    class_name: SiteBuilder
    show_how_to_buttons: true
    store_backend:
      class_name: TupleFilesystemStoreBackend
      base_directory: uncommitted/data_docs/local_site/
    site_index_builder:
      class_name: DefaultSiteIndexBuilder
fluent_datasources:
  exports:
    type: pandas_filesystem
    id: a4f63c05-f503-48d9-9aa2-0b2a6893d7f1
    assets:
      rain:
        type: csv
        id: a737ee76-6a7b-43ed-9bd2-b5783a13da05
        batch_definitions:
          monthly:
            id: 31bb23c4-2d2e-4025-9b9f-2b181d92107a
            partitioner:
              regex: rain-(?P<month>\d+)-(?P<year>\d+)\.csv
              param_names:
                - year
                - month
              sort_ascending: true
          december:
            id: 17e6bc68-76e2-459a-862a-3747b4c9d92d
            partitioner:
              regex: rain-12-2024.csv$
              param_names: []
        sep: ;
    base_directory: exports
  single:
    type: pandas
    id: 1022974b-99e3-4b3a-b530-1b15c5d2cde1
    assets:
      one:
        type: csv
        id: 938b6872-2d05-416f-a648-3190fc7d827f
        batch_definitions:
          all:
            id: e5b628ce-df91-4bc2-9350-2e6ee8b07fe2
            partitioner:
        filepath_or_buffer: exports/rain-12-2024.csv
        sep: ;
        nrows: 1
  gauges:
    type: sqlite
    id: f0372a0b-24ad-49d0-8d30-ed406b223aa3
    assets:
      rain:
        type: table
        id: 7cf027dc-78e5-40d4-b7b1-887d1b785875
        batch_metadata: {}
        batch_definitions:
          yearly:
            id: 4bcd9167-d607-4caa-8746-84b6743bb822
            partitioner:
              column_name: day
              sort_ascending: true
              method_name: partition_on_year
        table_name: rain
    connection_string: sqlite:///rain.db
  default_pandas_datasource:
    type: pandas
    id: c320b608-70f9-4098-bc49-bd14fee99bfe
analytics_enabled:
data_context_id: ff2c3b20-bd8b-4d08-8c96-33fe5366ff2b
