"""A small shop in SQLite, to try things on. It is the same on every machine."""

from __future__ import annotations

import os
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from sql_source.core.atomic import replacing

_SCHEMA = """
CREATE TABLE customers (
    id INTEGER PRIMARY KEY,
    name VARCHAR(80) NOT NULL,
    email VARCHAR(120) NOT NULL UNIQUE,
    phone VARCHAR(20),
    country CHAR(2) NOT NULL,
    created_at DATETIME NOT NULL,
    updated_at DATETIME NOT NULL
);
CREATE TABLE products (
    id INTEGER PRIMARY KEY,
    sku CHAR(8) NOT NULL UNIQUE,
    name VARCHAR(80) NOT NULL,
    category VARCHAR(20) NOT NULL,
    price DECIMAL(8, 2) NOT NULL,
    in_stock BOOLEAN NOT NULL,
    updated_at DATETIME NOT NULL
);
CREATE TABLE orders (
    id INTEGER PRIMARY KEY,
    customer_id INTEGER NOT NULL REFERENCES customers (id),
    status VARCHAR(10) NOT NULL,
    total DECIMAL(10, 2) NOT NULL,
    created_at DATETIME NOT NULL,
    updated_at DATETIME NOT NULL
);
CREATE TABLE order_items (
    id INTEGER PRIMARY KEY,
    order_id INTEGER NOT NULL REFERENCES orders (id),
    product_id INTEGER NOT NULL REFERENCES products (id),
    quantity INTEGER NOT NULL,
    unit_price DECIMAL(8, 2) NOT NULL,
    updated_at DATETIME NOT NULL
);
"""

_OPENING_DAY = datetime(2025, 1, 1)
_FIRST_NAMES = ("Ada", "Björn", "Chloé", "Dev", "Elena", "Farid", "Grace", "Hana", "Ivan", "José")
_LAST_NAMES = ("Ali", "Brown", "Chen", "Diaz", "Eze", "Fischer", "Gupta", "Ito", "Kowalski", "Novak")
_COUNTRIES = {"US": 40, "DE": 20, "GB": 15, "FR": 10, "JP": 10, "BR": 5}
_STATUSES = {"delivered": 70, "shipped": 12, "paid": 8, "pending": 5, "cancelled": 5}
_GOODS = {
    "kitchen": ("kettle", "teapot", "mug", "bowl"),
    "office": ("desk lamp", "notebook", "pen"),
    "outdoor": ("backpack", "lantern", "flask"),
}

Row = dict[str, Any]


def shop(path: str | os.PathLike[str] = "shop.db") -> str:
    """Make the shop, unless the file exists, and return its URL.

    It has `customers`, `products`, `orders` and `order_items`, each with a key `id` and an indexed
    `updated_at`. Three customers mistyped their email address, so that a check has something to find.
    """
    file = Path(path).resolve()
    if not file.exists():
        with replacing(file) as temporary:  # an interrupted run must not leave a half-made shop
            _write(temporary)
    return f"sqlite:///{file}"


def _write(file: Path) -> None:
    random = Random(2025)
    customers, products = _customers(random), _products(random)
    orders, items = _sales(random, customers, products)
    tables = {"customers": customers, "products": products, "orders": orders, "order_items": items}
    with closing(sqlite3.connect(file)) as db, db:
        db.executescript(_SCHEMA)
        for name, rows in tables.items():
            places = ", ".join(f":{column}" for column in rows[0])
            db.executemany(f"INSERT INTO {name} ({', '.join(rows[0])}) VALUES ({places})", rows)
            db.execute(f"CREATE INDEX {name}_updated_at ON {name} (updated_at)")


def _customers(random: Random) -> list[Row]:
    rows = []
    for number in range(1, 201):
        first, last = random.choice(_FIRST_NAMES), random.choice(_LAST_NAMES)
        at_sign = "." if number % 60 == 0 else "@"
        rows.append(
            {
                "id": number,
                "name": f"{first} {last}",
                "email": f"{last.lower()}{number}{at_sign}example.com",
                "phone": f"555-01{random.randrange(100):02}" if random.random() < 0.7 else None,
                "country": _pick(random, _COUNTRIES),
                "created_at": _moment(number / 2),
                "updated_at": _moment(number / 2 + random.uniform(0, 30)),
            }
        )
    return rows


def _products(random: Random) -> list[Row]:
    goods = [(category, name) for category, names in _GOODS.items() for name in names]
    colours = ("Black", "Blue", "Green", "Red")
    return [
        {
            "id": number,
            "sku": f"{category[:3].upper()}-{number:04}",
            "name": f"{colour} {name}",
            "category": category,
            "price": round(random.randint(4, 90) - 0.01, 2),
            "in_stock": random.random() < 0.9,
            "updated_at": _moment(random.uniform(0, 180)),
        }
        for number, ((category, name), colour) in enumerate(product(goods, colours), start=1)
    ]


def _sales(random: Random, customers: list[Row], products: list[Row]) -> tuple[list[Row], list[Row]]:
    orders: list[Row] = []
    items: list[Row] = []
    for number in range(1, 1001):
        day = 1 + number * 0.18 + random.uniform(0, 0.1)
        placed = _moment(day)
        signed_up = [customer for customer in customers if customer["created_at"] < placed]
        basket = [
            {
                "id": len(items) + line,
                "order_id": number,
                "product_id": good["id"],
                "quantity": random.choice((1, 1, 1, 2, 2, 3)),
                "unit_price": good["price"],
                "updated_at": placed,
            }
            for line, good in enumerate(random.sample(products, random.randint(1, 4)), start=1)
        ]
        items += basket
        orders.append(
            {
                "id": number,
                "customer_id": random.choice(signed_up)["id"],
                "status": _pick(random, _STATUSES),
                "total": round(sum(item["quantity"] * item["unit_price"] for item in basket), 2),
                "created_at": placed,
                "updated_at": _moment(day + random.uniform(0, 5)),
            }
        )
    return orders, items


def _pick(random: Random, weights: dict[str, int]) -> str:
    return random.choices(list(weights), list(weights.values()))[0]


def _moment(days_since_opening: float) -> str:
    return (_OPENING_DAY + timedelta(days=days_since_opening)).isoformat(" ", "seconds")
