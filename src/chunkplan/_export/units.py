"""Units as OME-Zarr spells them. Readers such as Neuroglancer refuse an image with any other."""

from __future__ import annotations

from chunkplan._graph.sizes import spelt_unit

_PREFIXES = {
    "y": "yocto",
    "z": "zepto",
    "a": "atto",
    "f": "femto",
    "p": "pico",
    "n": "nano",
    "u": "micro",
    "µ": "micro",
    "\N{GREEK SMALL LETTER MU}": "micro",
    "m": "milli",
    "c": "centi",
    "d": "deci",
    "": "",
    "h": "hecto",
    "k": "kilo",
    "M": "mega",
    "G": "giga",
    "T": "tera",
    "P": "peta",
    "E": "exa",
    "Z": "zetta",
    "Y": "yotta",
}


def _table(
    symbol: str, base: str, others: dict[str, tuple[str, float]]
) -> dict[str, tuple[str, float]]:
    """For each spelling, the spec's unit and how many of those it is."""
    table = {name: unit for names, unit in others.items() for name in names.split()}
    for short, long in _PREFIXES.items():
        table[short + symbol] = table[long + base] = (long + base, 1.0)
    return table


_LENGTHS = _table(
    "m",
    "meter",
    {
        "foot feet ft": ("foot", 1),
        "inches": ("inch", 1),
        "yard yd": ("yard", 1),
        "mile mi": ("mile", 1),
        "parsec pc": ("parsec", 1),
        "decameter dam": ("meter", 10),
        "thou mil": ("micrometer", 25.4),
        "point pt": ("millimeter", 25.4 / 72),
        "line li": ("millimeter", 25.4 / 12),
    },
)
_TIMES = _table(
    "s",
    "second",
    {
        "sec": ("second", 1),
        "msec": ("millisecond", 1),
        "usec µsec": ("microsecond", 1),
        "nsec": ("nanosecond", 1),
        "minute min": ("minute", 1),
        "hour h hr": ("hour", 1),
        "day d": ("day", 1),
        "decasecond das": ("second", 10),
        "week wk": ("day", 7),
        "year yr": ("day", 365.25),
    },
)


def spec_unit(letter: str, unit: str | None) -> tuple[str | None, float]:
    """An axis's unit, or None if the spec has none like it, and the factor for its numbers."""
    if unit is None or letter == "c":
        return None, 1.0
    if letter != "t" and (spelt := spelt_unit(unit)):
        return spelt, 1.0
    table = _TIMES if letter == "t" else _LENGTHS
    # As for lengths, "MS" and "Ms" are milliseconds.
    name = unit.strip().lower().replace("metre", "meter")
    singular = name.removesuffix("s") if len(name) > 2 else name
    return table.get(name) or table.get(singular) or (None, 1.0)
