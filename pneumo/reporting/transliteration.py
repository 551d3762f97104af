"""Transliterate users' names for plots and LaTeX, whose fonts may lack their script."""

import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable

WORD = re.compile(r"[^\s,:;()]+")


def make_transliterator(texts: Iterable[str], has_glyph: Callable[[str], bool]) -> Callable[[str], str]:
    """Return a function that replaces the characters without a glyph by Latin letters.

    Words that would become equal get a checksum: 山西 and 陕西 are both ShanXi.

    Args:
        texts: All texts of one table or plot, among which words must stay distinct.
        has_glyph: Whether the font has a character.
    """
    spellings = defaultdict(set)
    for text in texts:
        for word in WORD.findall(text):
            spellings[_transliterate_word(word, has_glyph)].add(word)

    def replace_word(match: re.Match[str]) -> str:
        word, latin = match[0], _transliterate_word(match[0], has_glyph)
        if latin != word and len(spellings[latin]) > 1:
            return f"{latin} [{zlib.crc32(word.encode(errors='backslashreplace')):08x}]"
        return latin

    return lambda text: WORD.sub(replace_word, text)


def _transliterate_word(word: str, has_glyph: Callable[[str], bool]) -> str:
    word = unicodedata.normalize("NFC", word)
    if all(map(has_glyph, word)):
        return word
    from anyascii import anyascii  # few runs need it

    letters = []
    for character in word:
        latin = character if has_glyph(character) else anyascii(character)
        letters.append(latin if latin.isprintable() else "?")
    return "".join(letters) or "?"
