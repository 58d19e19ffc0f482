"""The demo shop."""

from __future__ import annotations

from pathlib import Path

from sql_source.demo import shop
from tests.databases import Database


def test_the_shop_is_the_same_every_time():
    shop("first.db")
    shop("in/a/new/folder/second.db")
    assert Path("first.db").read_bytes() == Path("in/a/new/folder/second.db").read_bytes()


def test_an_existing_file_is_left_as_it_is():
    Database("sqlite", shop()).run("DELETE FROM order_items")
    assert Database("sqlite", shop()).rows("SELECT * FROM order_items") == []


def test_the_books_add_up():
    db = Database("sqlite", shop())
    assert db.rows("PRAGMA foreign_key_check") == []
    assert db.rows("""
        SELECT count(*) FROM orders JOIN customers ON customers.id = customer_id
        WHERE customers.created_at < orders.created_at AND orders.created_at <= orders.updated_at
        AND total = (SELECT round(sum(quantity * unit_price), 2) FROM order_items WHERE order_id = orders.id)
    """) == [(1000,)]


def test_three_email_addresses_are_mistyped():
    db = Database("sqlite", shop())
    assert db.rows("SELECT id FROM customers WHERE email NOT LIKE '%@%' ORDER BY id") == [
        (60,),
        (120,),
        (180,),
    ]
