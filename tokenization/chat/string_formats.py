"""Patterns for the string formats of JSON schemas. Each admits only text that pydantic reads as that format."""

import string
from collections.abc import Mapping
from typing import Any

from logitd.tokenization.chat.schema_document import UnenforceableError

_HEX = "[0-9a-fA-F]"

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_LEAP_DAY = f"([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_DAY})"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_COUNT = "[0-9]{1,5}"  # Of any unit; longer ones can overflow.
_DAYS = f"({_COUNT}Y({_COUNT}M)?({_COUNT}D)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_HOURS = f"T({_COUNT}H({_COUNT}M)?({_COUNT}S)?|{_COUNT}M({_COUNT}S)?|[0-9]{{1,8}}S)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"

_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"  # Two hyphens can start Punycode, which must then decode.
_HOST = rf"(({_LABEL}\.)*[a-zA-Z]({_LABEL}|-{_LABEL})?|{_IPV4})"  # A last label of digits would make it an address.
_PORT = "([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_URL_SIGN = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URL_TAIL = rf"(/{_URL_SIGN}*)*(\?({_URL_SIGN}|[/?])*)?(#({_URL_SIGN}|[/?])*)?"
_AFTER_SCHEME = f"://([a-zA-Z0-9._~-]+(:[a-zA-Z0-9._~-]+)?@)?{_HOST}(:{_PORT})?{_URL_TAIL}"
_SCHEME_BUT_FILE = "([a-eg-z]|f[a-hj-z])[a-z0-9+.-]*"
_HTTP_URL_LENGTH = 2083  # The only mark that pydantic's HttpUrl leaves in a schema.

_MAIL_LABEL = "[a-zA-Z0-9]{1,20}(-[a-zA-Z0-9]{1,20}){0,2}"
_EMAIL = rf"[a-zA-Z0-9_%+-]{{1,20}}(\.[a-zA-Z0-9_%+-]{{1,20}}){{0,2}}@({_MAIL_LABEL}\.){{1,2}}[a-zA-Z]{{2,20}}"

_REGEX_ATOM = r"([a-zA-Z0-9 _@:,/-]|\.|\\[dswDSW.+*?()$-]|\[\^?(a-z|A-Z|0-9|\\[dsw]|[_.@%+ ])+-?\])"
_REGEX_REPEAT = r"([*+?]|\{[0-9]{1,3},?\}|\{[01],[1-9][0-9]?\})?"
_REGEX_RUN = f"({_REGEX_ATOM}{_REGEX_REPEAT})+"


def _either(*patterns: str) -> str:
    return f"({'|'.join(patterns)})"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _ipv4_network(prefix: int) -> str:
    """The bits after the prefix must be zero."""
    octets = []
    for start in range(0, 32, 8):
        step = 1 << min(max(start + 8 - prefix, 0), 8)
        octets.append(_OCTET if step == 1 else _either(*map(str, range(0, 256, step))))
    return r"\.".join(octets) + f"/{prefix}"


def _base64(last_digits: str) -> str:
    """Of ASCII, since the same format stands for encoded bytes and for encoded UTF-8."""
    digits = string.ascii_uppercase + string.ascii_lowercase + string.digits + last_digits

    def without(bits: int) -> str:
        return _either(*(f"[{digit}]" for value, digit in enumerate(digits) if not value & bits))

    first, second = without(0b100000), without(0b1000)
    whole = f"{first}{second}{without(0b10)}{without(0)}"
    return f"({whole})*({first}{without(0b1111)}==|{first}{second}{without(0b11)}=)?"


_IPV6 = _either(f"({_GROUP}:){{7}}{_GROUP}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8)))
_IP_FORMS = {
    "network": (
        _either(*map(_ipv4_network, range(33))),
        _either(*(f"{_groups(count)}::/{16 * count}" for count in range(8)), f"{_IPV6}/128"),
    ),
    "interface": (f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"),
}

# llguidance knows these, but not for keys, and in most admits more than pydantic: a leap second, any port, the year 0.
_STANDARD = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": _IPV4,
    "uri": _either(
        _SCHEME_BUT_FILE + _AFTER_SCHEME,
        f"file:///{_URL_SIGN}+{_URL_TAIL}",
        f"(mailto|urn|tel|data):{_URL_SIGN}+{_URL_TAIL}",
    ),
}
_OTHERS = {
    **{f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for v in range(1, 9)},
    **{f"ipv4{form}": four for form, (four, _) in _IP_FORMS.items()},
    **{f"ipv6{form}": six for form, (_, six) in _IP_FORMS.items()},
    **{f"ipvany{form}": _either(*both) for form, both in _IP_FORMS.items()},
    "ipvanyaddress": _either(_IPV4, _IPV6),
    "name-email": f"([a-zA-Z]{{1,30}} ){{1,4}}<{_EMAIL}>",
    "base64": _base64("+/"),
    "base64url": _base64("-_"),
    "fraction": "-?[0-9]{1,18}(/[1-9][0-9]{0,17})?",
    "regex": rf"\^?({_REGEX_RUN}|\({_REGEX_RUN}(\|{_REGEX_RUN})*\){_REGEX_REPEAT})+\$?",
}
_ANY_TEXT = ("path", "password", "binary")


def format_pattern(name: str) -> str:
    """For a format that `without_format` leaves to llguidance, where the string is not written as JSON."""
    if pattern := (_STANDARD | {"hostname": _HOST, "ipv6": _IPV6}).get(name):
        return pattern
    raise UnenforceableError(f"the format {name!r} is not supported")


def without_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the schema with a pattern in place of its format, if there is one for it here."""
    name = schema.get("format")
    rest = {keyword: value for keyword, value in schema.items() if keyword != "format"}
    if not isinstance(name, str):
        return dict(schema)
    if name == "binary" and "maxLength" in schema:  # pydantic counts its bytes.
        pattern = r"[\x00-\x7f]*"
    elif name in _ANY_TEXT:
        return rest
    elif name in _OTHERS:
        pattern = _OTHERS[name]
    elif name not in _STANDARD or schema.keys() & {"pattern", "enum", "const"}:
        return dict(schema)  # The caller's own choice of text might lie outside the narrower pattern.
    elif name == "uri" and schema.get("maxLength") == _HTTP_URL_LENGTH:
        pattern = f"https?{_AFTER_SCHEME}"
    else:
        pattern = _STANDARD[name]
    matching = {"pattern": f"^{pattern}$"}
    return rest | ({"allOf": [*rest.get("allOf", ()), matching]} if "pattern" in rest else matching)
