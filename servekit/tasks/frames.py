"""Shows the reply to a video or an animation: when a label was seen, and a strip of the frames."""

from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

from servekit.runtime.media.previews import FRAME_SIDE, open_preview
from servekit.runtime.steps.conditions import findings_in
from servekit.runtime.types import Json
from servekit.tasks.base import Task
from servekit.tasks.drawing_style import draw_box, font_for

_COLUMNS, _ROWS = 5, 8  # of frames in one picture
_CAPTION_LINES, _LINE_HEIGHT, _GAP = 4, 17, 8


def frames_in(reply: Any) -> list[Json]:
    frames = reply.get("frames") if isinstance(reply, dict) else None
    is_ours = isinstance(frames, list) and all(isinstance(e, dict) and "frame" in e for e in frames)
    return list(frames or ()) if is_ours else []


def place_of(found: Json) -> str:
    if found.get("seconds") is None:
        return f"page {found['frame'] + 1}"
    return f"{found['seconds']:.2f} s (frame {found['frame']})"


def when(found: Any) -> str:
    """The end of a printed line, for a label or a box that says where it was seen."""
    if not (isinstance(found, dict) and "frame" in found):
        return ""
    return f"  {'on' if found.get('seconds') is None else 'at'} {place_of(found)}"


def draw_strips(task: Task, reply: Json, previews: list[str]) -> Iterator[tuple[str, Image.Image]]:
    """Each frame that was read, above its result. A long clip takes several pictures."""
    frames, most = frames_in(reply), _COLUMNS * _ROWS
    results = [_result_of(number, reply) for number in range(len(frames))]
    for start in range(0, len(frames), most):
        span = slice(start, start + most)
        own = zip(frames[span], results[span], previews[span], strict=True)
        tiles = [_tile(task, *each) for each in own]
        width, height = (max(each.size[axis] for each in tiles) + _GAP for axis in (0, 1))
        size = min(_COLUMNS, len(tiles)) * width + _GAP, -(-len(tiles) // _COLUMNS) * height + _GAP
        strip = Image.new("RGB", size, "white")
        for place, tile in enumerate(tiles):
            strip.paste(tile, (_GAP + place % _COLUMNS * width, _GAP + place // _COLUMNS * height))
        yield f".frames{start // most + 1}" if len(frames) > most else ".frames", strip


def _result_of(number: int, reply: Json) -> Any:
    own = {k: v for k, v in reply["frames"][number].items() if k not in ("frame", "seconds")}
    if own or len(reply.get("pages", ())) != len(reply["frames"]):
        return own
    page = reply["pages"][number]
    lines = page.get("lines", ()) if isinstance(page, dict) else ()
    return {"text": "\n".join(each["text"] for each in lines), "pages": [page]}


def _tile(task: Task, frame: Json, result: Any, preview: str) -> Image.Image:
    picture = open_preview(preview)
    for each in [result, *(result.get("steps") or {}).values()]:
        for label, _, box in findings_in(each) or ():
            if box and isinstance(each, dict):
                draw_box(
                    picture, label, label, [picture.width / each["width"] * e for e in box], 12
                )
    lines = [place_of(frame), *(task if task.is_valid(result) else Task()).describe(result)]
    size = max(picture.width, FRAME_SIDE * 2 // 3), picture.height + _CAPTION_LINES * _LINE_HEIGHT
    (tile := Image.new("RGB", size, "white")).paste(picture)
    for row, line in enumerate(lines[:_CAPTION_LINES]):
        place = 0, picture.height + row * _LINE_HEIGHT + 2
        ImageDraw.Draw(tile).text(place, line.strip()[:80], "black", font_for(line, 13))
    return tile
