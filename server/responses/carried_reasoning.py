"""`encrypted_content`, which some clients send back in place of a reasoning item's text. It is only encoded."""

from base64 import b64decode, b64encode

_PREFIX = "logitd:"


def pack(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack(content: object) -> str:
    """Raises ValueError for what `pack` did not write."""
    if not (isinstance(content, str) and content.startswith(_PREFIX)):
        raise ValueError(content)
    return b64decode(content.removeprefix(_PREFIX), validate=True).decode()
