sources:
  - name: raw
    tables: [{name: books}, {name: loans}, {name: members}, {name: _dlt_loads}]
