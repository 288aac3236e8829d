"""An encoder that follows docs/reference/formats.md, and uses no code of the package.

Each rule is behind `self.rule(name)`, so that a test can break one at a time.
"""

import json
import math
import re
import struct
import unicodedata
from datetime import UTC, datetime

import numpy as np
import pyarrow.parquet

MISSING = ("", "na", "n/a", "nan", "null", "none", "\\n", "<na>", "#n/a")
UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
ZONE = r" ?(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zh>\d\d):?(?P<zm>\d\d)?)?"
CLOCK = rf"(?P<H>\d\d?):(?P<N>\d\d)(?::(?P<S>\d\d)(?:\.\d+)?)? ?(?P<half>[ap]m)?{ZONE}"
THEN = rf"(?:(?:T| |, |, at ){CLOCK})?"
Y, ANY_Y, M, D = r"(?P<Y>\d{4})", r"(?P<Y>\d{4}|\d\d)", r"(?P<M>\d\d?)", r"(?P<D>\d\d?)"
NAME, WEEKDAY, NTH = r"(?P<name>[a-z]{3})[a-z]*\.?", r"(?:[a-z]{3,9},? )?", "(?:st|nd|rd|th)?"
MMDD = r"(?P<M>\d\d)(?P<D>\d\d)"
TIMES = {
    "iso": [rf"{Y}[-/.]{M}[-/.]{D}{THEN}", rf"{Y}-{M}-{D} (?P<H>\d\d)"],
    "day-first": [rf"{D}[-/.]{M}[-/.]{ANY_Y}{THEN}"],
    "month-first": [rf"{M}[-/]{D}[-/]{ANY_Y}{THEN}"],
    "year-first": [rf"(?P<Y>\d\d)[-/.]{M}[-/.]{D}{THEN}"],
    "month-name": [
        rf"{WEEKDAY}{D}{NTH}[-/ ]{NAME}[-/ ]{ANY_Y}{THEN}",
        rf"{WEEKDAY}{NAME}[-/ ]{D}{NTH},?[-/ ]{ANY_Y}{THEN}",
        rf"{Y}[-/ ]{NAME}[-/ ]{D}{THEN}",
        rf"{WEEKDAY}{NAME} +{D} {CLOCK} {Y}",
    ],
    "web-server": [rf"\[{D}/{NAME}/{Y}:{CLOCK}\]"],
    "yyyymmdd": [rf"{Y}{MMDD}(?:\.0)?"],
    "yymmddhh": [rf"(?P<Y>\d\d){MMDD}(?P<H>\d\d)(?:\.0)?"],
    "short-compact": [rf"(?P<Y>\d\d){MMDD}(?P<H>\d\d)(?P<N>\d\d)(?P<S>\d\d)?(?:\.0)?"],
    "compact": [rf"{Y}{MMDD}[-T_ ]?(?P<H>\d\d)(?P<N>\d\d)?(?P<S>\d\d)?(?:\d{{3}})?{ZONE}"],
    "clock": [CLOCK],
}
DAY = 86_400


def mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def duration(text):
    return sum(int(count) * UNITS[unit] for count, unit in re.findall(r"(\d+)(\w)", text))


class CellPort:
    """From a cell to numbers or keys. A bad cell raises ValueError."""

    def __init__(self, broken=None):
        self.broken, self.rules_met, self.composes = broken, set(), True

    def rule(self, name):
        self.rules_met.add(name)
        return name != self.broken

    def trim(self, text):
        return text.strip("".join(map(chr, range(33))) if self.rule("trim bytes up to 32") else None)

    def key(self, text):
        if self.composes if self.rule("accents follow the encoder") else True:
            text = unicodedata.normalize("NFC", text) if self.rule("compose accents") else text
        text = self.trim(text)
        whole = r"(-?(?:0|[1-9]\d*))\.0+" if self.rule("keep leading zeros") else r"(-?\d+)\.0+"
        if (found := re.fullmatch(whole, text)) and self.rule("drop .0"):
            text = found[1]
        if text in ("True", "TRUE", "False", "FALSE") and self.rule("fold booleans"):
            text = text.lower()
        data = (text if self.rule("keep the case") else text.lower()).encode()
        if len(data) <= (8 if self.rule("8 bytes are not hashed") else 7):
            return int.from_bytes(data, "little" if self.rule("little-endian") else "big")
        result = mix(len(data) if self.rule("hash the length in bytes") else len(text))
        for start in range(0, len(data) + (not self.rule("no empty last word")), 8):
            result = mix(result ^ int.from_bytes(data[start : start + 8], "little"))
        return max(result, 1)

    def is_marker(self, column, text, rule):
        return self.key(text) in map(self.key, column.get("missing", ())) and self.rule(rule)

    def category(self, column, text):
        if column.get("form") == "hex" and self.rule("hex"):
            number, modulo = int(text or "0", 16), column.get("modulo")
            return [(number % modulo if modulo and self.rule("modulo") else number) % 2**32 + 1]
        return [0 if self.is_marker(column, text, "a category's markers") else self.key(text)]

    def number(self, text):
        text = self.trim(text)
        if text.lower() in MISSING[: None if self.rule("spellings of missing") else 4]:
            return math.nan
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) and self.rule("a number's grammar"):
            raise ValueError(text)
        if abs(number := float(text)) > 3.4028234663852886e38 and self.rule("float32's range"):
            raise ValueError(text)
        return number

    def float32(self, number):
        return struct.unpack("f", struct.pack("f", number))[0] if self.rule("round to float32") else number

    def amount(self, column, text):
        text = text.replace("\u2212", "-") if self.rule("the minus sign") else text
        text = re.sub(r"^\((.+)\)$", r"-\1", text.strip()) if self.rule("parentheses") else text
        text = re.sub("[ \u00a0\u202f'\u2019](?=\\d{3})", "", text) if self.rule("spaces between groups") else text
        if unit := re.escape(column.get("unit", "")):
            text = re.sub(rf"^([-+]?){unit} *", r"\1", text) if self.rule("a unit before") else text
            text = re.sub(rf" *{unit}{'s?' if self.rule('a plural unit') else ''}$", "", text)
        decimal, group = ",." if column["form"] == "amount-comma" and self.rule("a decimal comma") else ".,"
        three_digits = r"(?=\d{3}(?!\d))" if self.rule("groups of three") else ""
        return self.number(re.sub(re.escape(group) + three_digits, "", text).replace(decimal, "."))

    def dense(self, column, text):
        form, markers = column.get("form", "raw"), column.get("missing", ())
        if self.is_marker(column, text, "a number's word markers"):
            return [math.nan]
        if form == "duration" and (found := re.fullmatch(r"(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)", text)):
            number = sum(float(part or 0) * 60**power for power, part in enumerate(reversed(found.groups())))
            number = number if self.rule("a duration in seconds") else number / 60
        else:
            number = self.amount(column, text) if form.startswith("amount") else self.number(text)
        numeric_markers = [float(one) for one in markers if re.fullmatch(r"[-.\d]+", one)]
        if number in numeric_markers and self.rule("markers that are numbers"):
            number = math.nan
        return [self.float32(0.0 if form == "clipped" and not number > 0 and self.rule("clip") else number)]

    def vector(self, column, value):
        width = column["width"]
        sparse = isinstance(value, str) and re.fullmatch(r"\((\d+),\[(.*)\],\[(.*)\]\)", value)
        if sparse and self.rule("sparse vectors"):
            given = dict(zip(sparse[2].split(","), sparse[3].split(","), strict=True))
            value = [given.get(str(index), "0") for index in range(int(sparse[1]))]
        elif isinstance(value, str):
            value = value.strip("[]{}() " if self.rule("a vector's brackets") else "[] ")
            value = re.split(r"\s*[,;|]\s*|\s+" if self.rule("a vector's separators") else r",? ?", value)
        numbers = [self.float32(self.number(item)) for item in value]
        if all(map(math.isnan, numbers)) and self.rule("an empty vector"):
            return [math.nan] * width
        if len(numbers) != width and self.rule("a vector's width"):
            raise ValueError(value)
        return numbers

    def split_list(self, column, text):
        text, form = text.strip(), column.get("form", "auto")
        brackets = {"[]", column.get("brackets", "[]") if self.rule("further brackets") else "[]"}
        if text[:1] + text[-1:] in brackets and self.rule("a list's brackets"):
            text = re.sub(r"""['"]\s+['"]""", ",", text[1:-1]) if self.rule("spaces between quotes") else text[1:-1]
            has_marks = re.search("""[,'"]""", text) and self.rule("commas and quotes keep spaces")
            items = (text if has_marks or not self.rule("spaces as commas") else text.replace(" ", ",")).split(",")
        elif form == "auto" or not self.rule("a list's own separator"):
            items = re.split("[|,;^]" if self.rule("the four separators") else "[|,;]", text)
        else:
            items = text.split(form)
        return [item.strip(" '\"") if self.rule("trim quotes") else item for item in items]

    def words(self, text):
        text = unicodedata.normalize("NFC", text) if self.rule("compose words") else text
        if self.rule("lower case"):
            text = "".join(letter.lower()[0] for letter in text) if self.rule("letter by letter") else text.lower()
        spaced = ""
        for letter in text:
            if unicodedata.name(letter, "").startswith(("CJK", "HIRAGANA", "KATAKANA")) and self.rule("CJK words"):
                letter = f" {letter} "
            elif unicodedata.category(letter)[0] not in ("LMN" if self.rule("marks in words") else "LN"):
                letter = " "
            spaced += letter
        return spaced.split()

    def items(self, column, value):
        if isinstance(value, list):
            items = value if self.rule("an array keeps its quotes") else [item.strip("'") for item in value]
        elif self.is_marker(column, value, "a whole cell as a marker"):
            items = []
        else:
            items = self.words(value) if column["role"] == "text" else self.split_list(column, value)
        keys = [self.key(item) for item in items if not self.is_marker(column, item, "items that are markers")]
        keys, length = [key for key in keys if key or not self.rule("drop empty items")], column.get("max_length", 1)
        keys = keys[-length:] if column.get("last") and self.rule("the last items") else keys[:length]
        padding = [0] * (length - len(keys))
        return keys + padding if self.rule("pad at the end") else padding + keys

    def seconds(self, column, text, form):
        """None for missing."""
        if self.trim(text).lower() in MISSING or self.is_marker(column, text, "a time's markers"):
            return None
        is_textual = form in ("iso", "day-first", "month-first", "year-first", "month-name", "web-server")
        if form == "epoch" or (is_textual and text.isdecimal() and self.rule("an epoch among dates")):
            number = self.number(text)
            for _ in range(3 if self.rule("nanoseconds") else 2):
                number = number / 1000 if number >= 1e11 else number
            if is_textual and not 3e8 <= number < 3e9 and self.rule("a likely epoch"):
                raise ValueError(text)
            return math.floor(number) if self.rule("round an epoch down") else int(number)
        if form == "excel" and "-" not in text:
            return (round if self.rule("round Excel's days") else math.floor)((self.number(text) - 25_569) * DAY)
        patterns = TIMES.get(form, []) if self.rule(f"the form {form}") else []
        for pattern in patterns + (TIMES["iso"] if form != "iso" and self.rule("ISO in any form") else []):
            if found := re.fullmatch(pattern, text.strip(), re.IGNORECASE):
                if column.get("zoned") and self.rule("zoned") and not (found["sign"] or found["utc"]):
                    raise ValueError(text)
                return self.seconds_of(found.groupdict(), form)
        raise ValueError(text)

    def seconds_of(self, parts, form):
        year, hour = int(parts.get("Y", 1970)), int(parts.get("H") or 0)
        if year < 100:
            is_recent = year < (69 if self.rule("the century") else 70)
            year += 2000 if is_recent or (form == "yymmddhh" and self.rule("yymmddhh's century")) else 1900
        month = MONTHS.index(parts["name"].lower()) + 1 if "name" in parts else int(parts.get("M", 1))
        if parts.get("half") and self.rule("am and pm"):
            hour = (hour % 12 if self.rule("12 am") else hour) + 12 * (parts["half"].lower() == "pm")
        minute, second = int(parts.get("N") or 0), int(parts.get("S") or 0)
        moment = datetime(year, month, int(parts.get("D", 1)), hour, minute, second, tzinfo=UTC)
        offset = int(parts.get("zh") or 0) * 3600 + int(parts.get("zm") or 0) * 60 * self.rule("a zone's minutes")
        return int(moment.timestamp()) - offset * (-1 if parts.get("sign") == "-" else 1) * self.rule("zones")

    def moment(self, column, text, clock):
        """The seconds, and whether they tell the hour."""
        seconds = self.seconds(column, text, column.get("form", "iso"))
        if clock is None or seconds is None or not self.rule("a column for the time of day"):
            return seconds, True
        of_day = self.seconds({}, clock, "clock")
        if of_day is not None and abs(of_day) >= 2 * DAY and self.rule("a clock drops its date"):
            of_day %= DAY
        return seconds - seconds % DAY + (of_day or 0), of_day is not None or not self.rule("no clock, no hour")

    def time(self, column, text, clock=None):
        seconds, has_hour = self.moment(column, text, clock)
        hour = str(seconds // 3600 % 24) if seconds is not None and has_hour else ""
        weekday = "" if seconds is None else str((seconds // DAY + (3 if self.rule("Monday is 0") else 4)) % 7)
        return [self.key(hour), self.key(weekday)][: 1 if column.get("form") == "clock" else 2]

    def cell(self, column, value, clock=None):
        if column["role"] == "time":
            return self.time(column, value, clock)
        read = {"categorical": self.category, "dense": self.dense, "position": self.dense, "vector": self.vector}
        return read.get(column["role"], self.items)(column, value)

    def hashed_id(self, key, size):
        if key == 0 and self.rule("hashing keeps missing"):
            return 0
        word = mix(key) if self.rule("mix before hashing") else key
        return 2 + (word if self.rule("an unsigned remainder") else word - (word >> 63 << 64)) % size


class Port(CellPort):
    """From a row to the arrays of an export."""

    def __init__(self, folder, broken=None):
        super().__init__(broken)
        self.folder, self.record = folder / "encoder", json.loads((folder / "encoder/encoder.json").read_text())
        self.columns, self.composes = self.record["columns"], self.record.get("composed_accents", False)
        self.features = [pair for name, column in self.columns.items() for pair in self.features_of(name, column)]
        self.tables = []
        for number in range(len(list(self.folder.glob("join-*.parquet")))):
            table = pyarrow.parquet.read_table(self.folder / f"join-{number}.parquet")
            rows = [{name: "" if one is None else str(one) for name, one in row.items()} for row in table.to_pylist()]
            key = table.column_names[0]
            self.tables.append((key, {self.key(row.pop(key)): row for row in rows}))
        names = [name for name, _ in self.features]
        self.vocabularies = {
            name: np.load(self.folder / f"keys-{names.index(owner)}.npy").tolist() for name, owner in self.features
        }

    def features_of(self, name, column):
        """Each with the feature whose vocabulary it uses."""
        if column["role"] == "time":
            return [(f"{name}.{part}",) * 2 for part in ("hour", "weekday")][
                : 1 if column.get("form") == "clock" else 2
            ]
        if column["role"] == "history":
            return [(name, column["item"]), *((f"{name}.{one}", one) for one in column.get("attributes", ()))]
        return [(name, name)] if column["role"] in ("categorical", "list", "text") else []

    def id(self, feature, key):
        if key in (vocabulary := self.vocabularies[feature]):
            return vocabulary.index(key) + (2 if self.rule("ids count from 2") else 1)
        return 1 if key and self.rule("an unknown key is 1") else 0

    def joined(self, row, keys=None):
        """`keys` holds the keys of columns whose text is not known."""
        for name, table in self.tables if self.rule("join") else ():
            for column, value in table.get((keys or {}).get(name) or self.key(row.get(name, "")), {}).items():
                is_own = row[column].strip() or not self.rule("fill empty cells") if column in row else False
                row = row if is_own and self.rule("the row's value wins") else row | {column: value}
        return row

    def history(self, name, column, row):
        items, length = self.items(column | {"last": True}, row.get(name, "")), column["max_length"]
        if column.get("per") and not (any(items) and self.rule("a given history wins")):
            number = [one for one, its in self.columns.items() if its["role"] == "history"].index(name)
            saved, time = np.load(self.folder / f"history-{number}.npy"), self.columns[column["time"]]
            saved = saved[saved[:, 0] == mix(self.key(row[column["per"]]))]
            now = self.moment(time, row[column["time"]], row.get(time.get("clock")))[0]
            now = now or (math.inf if self.rule("no time is now") else 0)
            times = saved[:, 1].view(np.float64) + duration(column.get("delay", ""))
            items = saved[times < now if self.rule("strictly earlier") else times <= now, 2][-length:].tolist()
            items += [0] * (length - len(items))
        yield items
        for attribute in column.get("attributes", ()):
            its = self.columns[attribute]
            values = [self.joined({}, {column["item"]: item}).get(attribute, "") for item in items]
            keys = [self.cell(its, value)[: min(its.get("max_length", 1), 8)] for value in values]
            yield [key for own in (keys if self.rule("item by item") else zip(*keys, strict=True)) for key in own]

    def events(self, key, end):
        """The second, the views and the clicks of each of a key's entries before `end`."""
        found = []
        for number in range(json.loads((self.folder / "counter-0.json").read_text())["tables"]):
            table = np.load(self.folder / f"counter-{number}.npy")
            own = table[table[:, 0] == key, 1:].view(np.int64)
            found += np.column_stack([own[:, 0], np.diff(own[:, 1:], axis=0, prepend=0)])[own[:, 0] < end].tolist()
        return np.array(found).reshape(-1, 3)

    def counter(self, name, column, row):
        spans, time = list(map(duration, column["spans"])), self.columns[column["time"]]
        now = self.moment(time, row[column["time"]], row.get(time.get("clock")))[0]
        cutoff = -math.inf if now is None else now - duration(column.get("delay", ""))
        log = self.events(0, cutoff)
        end = log[:, 0].max() + 1 if len(log) else -math.inf
        exact_from = json.loads((self.folder / "counter-0.json").read_text())["exact_from"]
        if cutoff < exact_from or cutoff - end > duration(column["max_lag"]):
            return [math.nan] * (3 * len(spans) + 6)
        key = mix(1 + [one for one, its in self.columns.items() if its["role"] == "counter"].index(name))
        for part in column["of"]:
            key = mix((key + self.cell(self.columns[part], row.get(part, ""))[0]) % 2**64)
        own, prior, numbers = self.events(key & ~1, end), (log[:, 2].sum() + 0.5) / (log[:, 1].sum() + 1), []
        for span in (*spans, math.inf):
            views, clicks = own[own[:, 0] >= end - span, 1:].sum(0)
            odds = (clicks / prior + 10) / (max(views - clicks, 0) / (1 - prior) + 10) if views else 1
            numbers += [math.log(1 + views), math.log(1 + clicks), math.log(odds)]
        ages = [math.log(end - own[:, 0].min()), math.log(end - own[:, 0].max())] if len(own) else [math.nan] * 2
        return np.float32([*numbers, *ages, 3]).tolist()

    def encode(self, row):
        row, numbers, keys = self.joined(row), {"dense": [], "counter": [], "vector": []}, []
        numbers["position"] = numbers["vector"]
        for name, column in self.columns.items():
            if column["role"] == "counter":
                numbers["counter"] += self.counter(name, column, row)
            elif column["role"] in numbers:
                numbers[column["role"]] += self.cell(column, row.get(name, ""))
            elif column["role"] == "history":
                keys += self.history(name, column, row)
            elif column["role"] == "time":
                keys += [[key] for key in self.time(column, row[name], row.get(column.get("clock")))]
            elif self.features_of(name, column):
                keys.append(self.cell(column, row.get(name, "")))
        ids = [self.id(name, key) for (name, _), own in zip(self.features, keys, strict=True) for key in own]
        return numbers["dense"] + numbers["counter"] + numbers["vector"], ids
