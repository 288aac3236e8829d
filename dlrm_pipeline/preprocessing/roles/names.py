"""What a column's name hints at. A hint decides only where the values allow more than one role."""

import re

_CODE_WORDS = re.compile(
    r"id|ids|code|type|cat|category|categorical|class|group|segment|hash|key|zip|zipcode|postcode|pos|position"
    r"|slot|gender|sex|country|region|city|brand|campaign|creative|advertiser|publisher|channel|os|ip|app|site"
    r"|device|user|item|ad|sku|weekday|sparse|c|uid|adgroup|[a-z]+(?<!pa)(?<!val)(?<!b)id"
    r"|customer|client|member|visitor|account|buyer|seller|merchant|vendor|supplier|shop|store|product|offer|coupon"
    r"|article|video|movie|song|track|album|artist|author|creator|owner|query|keyword|topic|tag|genre|cate|placement|banner|domain"
    r"|exchange|adexchange|network|carrier|browser|platform|language|province|state|district|department|session"
)
_AMOUNT_WORDS = re.compile(
    r"i|int|dense|n|num|number|count|cnt|total|sum|mean|avg|price|cost|bid|amount|age|rate|ratio|score|ctr"
    r"|duration|length|size|width|height|days|seconds|minutes|clicks|views|visits|impressions|affinity"
    r"|income|spend|revenue|salary|balance|budget|per"
)
# These give way to a code word that ends the name, as in time_slot.
_MEASURE_WORDS = re.compile(
    r"time|distance|dist|depth|weight|quantity|qty|hours|weeks|months|years|year|ms|sec|secs|bytes|km|cents|wage"
    r"|gain|gains|loss|losses|profit|fee|discount|frequency|recency|tenure|latency|dwell|rank|rating|max|min|median"
    r"|population|followers|likes|sales|orders|purchases|pages|sessions|points"
)
_CONNECTING_WORDS = frozenset(("on", "in", "to", "from", "at", "of", "by", "for", "with", "since", "last", "this"))
_PLURAL = re.compile(r".{2,}(?<![su])(?<!id)s")
_TIME_WORDS = re.compile(
    r"time|timestamp|ts|date|datetime|dt|hour|day|at|epoch|when|created|updated|stamp|unixtime|clock|[a-z]+(date|time)"
)
ROW_ID = re.compile(
    r"unnamed: \d+|__index_level_\d+__|_?(id|idx|index|uuid|guid)|"
    r"(row|record|line|instance|sample|event|log|request|impression|imp|click|auction)[ _-]?(id|no|number)?",
    re.IGNORECASE,
)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)] or [""]


def _has(pattern: re.Pattern[str], words: list[str]) -> bool:
    return any(map(pattern.fullmatch, words))


def hints_at_time(name: str) -> bool:
    return _has(_TIME_WORDS, _words(name))


def hints_at_version(name: str) -> bool:
    return _words(name)[-1] in ("version", "ver", "osv", "sdk", "build")


def mentions_a_code(name: str) -> bool:
    return _has(_CODE_WORDS, _words(name))


def hinted_role(name: str) -> str | None:
    """`dense` or `categorical` for a column of whole numbers, or None if the name says neither."""
    words = _words(name)
    if words[-1] in ("id", "code", "type") or name.replace("_", "").isdecimal():
        return "categorical"
    # In time_on_site and orders_last_campaign, the words before the connecting one say what the column holds.
    subject = next((words[:index] for index in range(1, len(words)) if words[index] in _CONNECTING_WORDS), [])
    if _has(_AMOUNT_WORDS, words) or _has(_MEASURE_WORDS, subject) or _has(_PLURAL, subject[-1:]):
        return "dense"
    if _CODE_WORDS.fullmatch(words[-1]) or words[0] in ("c", "cat", "sparse", "id"):
        return "categorical"
    return "dense" if _has(_MEASURE_WORDS, words) else None
