"""A generated shop: a table of users, a table of items, and one day of events with three outcomes."""

from pathlib import Path

import numpy as np
import pandas as pd

from dlrm_pipeline.jit.intrinsics import mix_array

FILE_NAMES = ("users.csv", "items.csv", "events.csv")
_USERS, _FIRST_ITEMS, _NEW_ITEMS_A_DAY = 1000, 400, 10
_CATEGORIES = np.array(["books", "fashion", "games", "garden", "kitchen", "music", "sports", "toys"])
_COUNTRIES = np.array(["BR", "DE", "FR", "IN", "JP", "US"])
_TAGS = np.array(["bundle", "eco", "gift", "new", "premium", "sale"])
_DEVICES = np.array(["phone", "desktop", "tablet"])
_FIRST_DAY, _DAY_SECONDS, _INTEREST_SECONDS = np.datetime64("2025-01-06T00:00:00"), 86_400, 36 * 3600
_BLOCK_ROWS = 1 << 18


def write_shop(paths: list[Path], rows: int, seed: int, day: int) -> None:
    """`paths` follow FILE_NAMES. Users and items are the same for every seed, and each day adds items."""
    users, items = _users(), _items(_FIRST_ITEMS + _NEW_ITEMS_A_DAY * day)
    users.to_csv(paths[0], index=False)
    items.to_csv(paths[1], index=False)
    with paths[2].open("w", encoding="utf-8", newline="") as file:
        for start in range(0, rows, _BLOCK_ROWS):
            seconds = day * _DAY_SECONDS + np.arange(start, min(start + _BLOCK_ROWS, rows)) * _DAY_SECONDS // rows
            events = _events(np.random.default_rng([seed, day, start]), seconds, users, items)
            events.to_csv(file, index=False, header=not start)


def _uniform(numbers: np.ndarray, purpose: int) -> np.ndarray:
    """A fixed value from 0 to 1 for each number."""
    return (mix_array(numbers.astype(np.int64) * 64 + purpose + 1) >> np.uint64(40)) / 2.0**24


def _pick(values: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    return values[(uniform * len(values)).astype(np.int64)]


def _users() -> pd.DataFrame:
    numbers = np.arange(_USERS)
    return pd.DataFrame(
        {
            "user_id": [f"u{number:04}" for number in numbers],
            "age": (18 + 55 * _uniform(numbers, 0) ** 1.5).astype(np.int64),
            "country": _pick(_COUNTRIES, _uniform(numbers, 1)),
            "member": _uniform(numbers, 2) < 0.3,
        }
    )


def _items(count: int) -> pd.DataFrame:
    numbers = np.arange(count)
    has_tag = np.column_stack([_uniform(numbers, 10 + tag) < 0.3 for tag in range(len(_TAGS))])
    return pd.DataFrame(
        {
            "item_id": [f"item-{number:05}" for number in numbers],
            "category": _pick(_CATEGORIES, _uniform(numbers, 3)),
            "price": np.round(3 * 60 ** _uniform(numbers, 4), 2),
            "tags": ["|".join(_TAGS[own]) for own in has_tag],
        }
    )


def _events(random: np.random.Generator, seconds: np.ndarray, users: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    rows = len(seconds)
    user = (random.random(rows) ** 3 * len(users)).astype(np.int64)
    item = len(items) - 1 - (random.random(rows) ** 1.5 * len(items)).astype(np.int64)  # New items are shown most.
    device = random.choice(_DEVICES, rows, p=[0.6, 0.3, 0.1])
    age, member = users["age"].to_numpy()[user], users["member"].to_numpy()[user]
    category, log_price = items["category"].to_numpy()[item], np.log(items["price"].to_numpy()[item] / 25)
    on_sale = items["tags"].str.contains("sale").to_numpy()[item]
    # A user is after one category for a day and a half. No column says which, and their recent clicks show it.
    period = (seconds + (_uniform(user, 5) * _INTEREST_SECONDS).astype(np.int64)) // _INTEREST_SECONDS
    wanted = category == _pick(_CATEGORIES, _uniform(period * _USERS + user, 6))
    suits_age = np.where(np.isin(category, ["fashion", "games", "music", "sports"]), 40 - age, age - 40) / 20
    click_logit = -2.7 + 3 * wanted + 0.8 * suits_age + 0.8 * on_sale - 0.3 * log_price + _uniform(item, 7) - 0.5
    click = random.logistic(size=rows) < click_logit
    purchase_logit = -1.8 + 0.8 * wanted + member - 0.6 * log_price + 0.5 * (device == "desktop")
    return pd.DataFrame(
        {
            "time": (_FIRST_DAY + seconds.astype("timedelta64[s]")).astype(str),
            "user_id": users["user_id"].to_numpy()[user],
            "item_id": items["item_id"].to_numpy()[item],
            "device": device,
            "click": click.astype(np.int64),
            "purchase": (click & (random.logistic(size=rows) < purchase_logit)).astype(np.int64),
            "watch_time": np.round(click * random.lognormal(2.5 + 0.6 * wanted + 0.2 * log_price, 0.6), 1),
        }
    )
