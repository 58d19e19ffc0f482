-- Each version of a loan, with its book and member as they were when the model first saw it.
{{ config(materialized="incremental") }}

with loads as (
    select load_id, rank() over (order by load_id::double) as load_number
    from {{ source("raw", "_dlt_loads") }}
    where status = 0 and schema_name = 'sql_database'
)

select loans.id, loans.days, loans.fee, books.title, members.name, loads.load_number, loads.load_id
from {{ source("raw", "loans") }} loans
join loads on loads.load_id = loans._dlt_load_id
join {{ source("raw", "books") }} books on books.id = loans.book_id
join {{ source("raw", "members") }} members on members.id = loans.member_id and members._dlt_valid_to is null
{% if is_incremental() %}
where loads.load_id > (select max(load_id) from {{ this }})
{% endif %}
