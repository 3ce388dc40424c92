"""FITS header editing that bypasses astropy, which rewrites and may misalign irregular cards."""

import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from astropy.io.fits import Card, VerifyError

BLOCK_BYTES = 2880
CARD_LENGTH, KEYWORD_LENGTH = 80, 8
type CardValue = bool | int | float | str


class HeaderCards:
    """The cards of a header. Each is preserved byte for byte unless it is updated."""

    def __init__(self, header: bytes = b"END".ljust(CARD_LENGTH)) -> None:
        text = header.decode("latin-1")
        self._cards = [
            text[start : start + CARD_LENGTH] for start in range(0, len(text), CARD_LENGTH)
        ]
        del self._cards[self._list_keywords().index("END") :]

    def __contains__(self, keyword: str) -> bool:
        return keyword in self._list_keywords()

    def __bytes__(self) -> bytes:
        text = "".join(self._cards) + "END"
        return (text + " " * (-len(text) % BLOCK_BYTES)).encode("latin-1")

    def get(self, keyword: str) -> Any:
        """Return the value of `keyword`, or None if its card is missing or unparsable."""
        with suppress(ValueError, VerifyError):
            return Card.fromstring(self._cards[self._list_keywords().index(keyword)]).value
        return None

    def update(self, values: Mapping[str, CardValue], *, after: str | None = None) -> None:
        """Set `values`, keeping comments. New cards follow the keyword `after`, or go last."""
        insert_index = self._list_keywords().index(after) + 1 if after else len(self._cards)
        for keyword, value in values.items():
            if keyword in self:
                index = self._list_keywords().index(keyword)
                comment = re.sub("[^ -~]", "?", self._cards[index].partition(" /")[2].strip())
                self._cards[index] = Card(keyword, value, comment).image
            else:
                self._cards.insert(insert_index, Card(keyword, value).image)
                insert_index += 1

    def remove(self, pattern: str) -> None:
        """Remove every card whose keyword matches the regular expression `pattern`."""
        pairs = zip(self._list_keywords(), self._cards, strict=True)
        self._cards = [card for keyword, card in pairs if not re.fullmatch(pattern, keyword)]

    def add_text(self, keyword: str, text: str) -> None:
        """Append `text` as cards with the commentary `keyword`, HISTORY or COMMENT."""
        for line in textwrap.wrap(re.sub("[^ -~]", "?", text), CARD_LENGTH - KEYWORD_LENGTH):
            self._cards.append(f"{keyword:{KEYWORD_LENGTH}}{line}".ljust(CARD_LENGTH))

    def _list_keywords(self) -> list[str]:
        return [card[:KEYWORD_LENGTH].rstrip().upper() for card in self._cards]
