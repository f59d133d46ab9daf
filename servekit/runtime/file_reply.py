"""A result in another format than JSON, such as a PDF."""

import base64
from dataclasses import dataclass

from servekit.runtime.types import Json

DOCUMENT_KEY = "document"


@dataclass(frozen=True)
class FileReply:
    """Put this in a result under the key "document". A plain request for one file then gets the
    content as its body. Every other reply is still JSON, and has the content under that key."""

    content: str | bytes
    content_type: str
    warning: str = ""  # sent as a header, since the body has no place for it

    @staticmethod
    def within(result: object) -> "FileReply | None":
        found = result.get(DOCUMENT_KEY) if isinstance(result, dict) else None
        return found if isinstance(found, FileReply) else None

    @property
    def data(self) -> bytes:
        return self.content.encode() if isinstance(self.content, str) else self.content

    def as_json(self) -> Json:
        if isinstance(self.content, str):
            return {"content_type": self.content_type, "text": self.content}
        return {"content_type": self.content_type, "base64": base64.b64encode(self.data).decode()}

    @classmethod
    def from_json(cls, fields: Json) -> "FileReply":
        content = fields["text"] if "text" in fields else base64.b64decode(fields["base64"])
        return cls(content, fields["content_type"])
