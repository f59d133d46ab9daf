"""The formats, besides JSON, in which OCR gives a document."""

from enum import StrEnum


class Format(StrEnum):
    pdf = "pdf"
    hocr = "hocr"
    alto = "alto"
    text = "text"
    markdown = "markdown"

    @property
    def suffix(self) -> str:
        return {"alto": ".xml", "text": ".txt", "markdown": ".md"}.get(self, f".{self}")
