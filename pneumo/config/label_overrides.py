"""Encode and decode `data.labels.OLD=NEW` overrides, in which OLD may be any text.

Hydra's grammar allows only ASCII letters and digits in keys. Any other label is encoded as `$` and its bytes in hex.
"""

import re

# OLD may contain an unescaped =. NEW may contain one inside quotes.
LABEL_OVERRIDE = re.compile(r"""(data\.(?:sites\.[^=]+?\.)?labels\.)(.*?)=('[^']*'|"[^"]*"|[^=]*)""", re.DOTALL)
VALID_KEY = re.compile(r"[A-Za-z][A-Za-z0-9_-]*|0|[1-9][0-9]*")
ENCODED_KEY = re.compile(r"\$((?:[0-9a-f]{2})*)")


def encode_label_override(argument: str) -> str:
    """Encode `argument` for Hydra's grammar if it is a label override, and otherwise return it unchanged."""
    match = LABEL_OVERRIDE.fullmatch(argument)
    if match is None:
        return argument
    section, old, new = match.groups()
    if not VALID_KEY.fullmatch(old):
        old = "$" + old.encode(errors="surrogateescape").hex()
    # A comma starts a sweep, and a value with quotes or escapes is in Hydra's syntax already.
    if new != "null" and not re.search(r"""[,'"\\]""", new):
        new = f"'{new}'"
    return f"{section}{old}={new}"


def quote_class_name(name: str) -> str:
    """Quote the class `name`, if necessary, for use as NEW."""
    if not re.search(r"[=,']", name):
        return name
    return f'"{name}"' if "'" in name else f"'{name}'"


def unquote_class_name(text: str) -> str:
    """Remove one pair of enclosing quotes from `text`."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def decode_label(key: str) -> str:
    """Return the label that `encode_label_override` encoded as `key`."""
    match = ENCODED_KEY.fullmatch(key)
    return bytes.fromhex(match[1]).decode(errors="surrogateescape") if match else key
