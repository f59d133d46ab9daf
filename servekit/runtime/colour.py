"""Any of Pillow's pixel modes to 8-bit RGB."""

import numpy as np
from PIL import Image


def to_rgb(image: Image.Image, sample_bits: int = 16) -> Image.Image:
    """Scale deep samples rather than clip them, and lay transparency over white."""
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image, sample_bits)
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(rgba, mask=rgba)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image, sample_bits: int) -> Image.Image:
    stored = np.asarray(image)
    samples = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** min(sample_bits, 16) - 1
    else:
        # 32-bit and float samples have no agreed range: take the smallest usual one that fits.
        black, top = min(0.0, float(samples.min())), float(samples.max())
        white = next((usual for usual in (1.0, 255.0, 65535.0) if top <= usual), top)
    scale = 255 / (white - black)
    samples *= scale
    samples += 0.5 - black * scale
    grey = samples.clip(0, 255, out=samples).astype(np.uint8)
    if "transparency" in image.info:
        grey[stored == image.info["transparency"]] = 255
    return Image.fromarray(grey)
