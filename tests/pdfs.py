"""Small PDFs for the OCR tests, and two independent readers of them."""

import io
import subprocess

import numpy as np
import pikepdf
import pypdfium2
from matplotlib import rc_context
from matplotlib.figure import Figure

from tests.support import program

TITLE = b"BT /F 14 Tf 30 150 Td (Ferry booking form) Tj ET\n"


def cid_font(encoding, ordering):
    """A font that is not embedded."""
    return (
        b"<</Type/Font/Subtype/Type0/BaseFont/Absent/Encoding/%b/DescendantFonts[<</Type/Font"
        b"/Subtype/CIDFontType0/BaseFont/Absent/CIDSystemInfo<</Registry(Adobe)/Ordering(%b)"
        b"/Supplement 2>>/FontDescriptor<</FontName/Absent/Flags 6/FontBBox[0 -200 1000 900]"
        b"/Ascent 880/Descent -120>>>>]>>" % (encoding, ordering)
    )


CHINESE = cid_font(b"UniGB-UCS2-H", b"GB1")


def pdf(content, font=CHINESE, page=b"", size=(420, 200)):
    return (
        b"%%PDF-1.7\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        b"2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Contents 4 0 R%b/Resources<</Font"
        b"<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>/C %b>>>>>>endobj\n"
        b"4 0 obj<</Length %d>>stream\n%b\nendstream endobj\ntrailer<</Root 1 0 R>>"
        % (*size, page, font, len(content), content)
    )


def shown(text, before=b""):
    return b"BT %b /C 14 Tf 30 110 Td <%b> Tj ET\n" % (
        before,
        text.encode("utf-16-be").hex().encode(),
    )


def field(value, more=b""):
    return (
        b"/Annots[<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/V<feff%b>/DA(/F 14 Tf 0 g)"
        b"/Rect[30 100 250 125]%b>>]" % (value.encode("utf-16-be").hex().encode(), more)
    )


def born_digital(pages, picture=None):
    """Each page is a list of lines, in an embedded font. `picture` goes below the first page's."""
    merged, sources = pikepdf.new(), []
    for number, lines in enumerate(pages):
        figure = Figure(figsize=(4, 3))
        for row, line in enumerate(lines):
            figure.text(0.08, 0.88 - 0.08 * row, line, size=11)
        if picture and not number:
            axes = figure.add_axes((0.05, 0.02, 0.9, 0.4))
            axes.imshow(np.asarray(picture), interpolation="none")
            axes.set_axis_off()
        with rc_context({"pdf.fonttype": 42}):
            figure.savefig(file := io.BytesIO(), format="pdf")
        sources.append(pikepdf.open(file))
        merged.pages.extend(sources[-1].pages)
    return saved(merged)


def opened(data):
    return pikepdf.open(io.BytesIO(data))


def saved(pdf, **settings):
    pdf.save(file := io.BytesIO(), **settings)
    return file.getvalue()


def edited(data, change):
    change(pdf := opened(data))
    return saved(pdf)


def rendered(data, index=0, dpi=100):
    return pypdfium2.PdfDocument(data)[index].render(dpi / 72).to_pil().convert("RGB")


def pdfium_text(data):
    return "\n".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(data))


def poppler(data, *flags):
    command = [program("pdftotext"), *flags, "-", "-"]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout.decode()


def check_with_qpdf(data, folder):
    (folder / "checked.pdf").write_bytes(data)
    done = subprocess.run([program("qpdf"), "--check", folder / "checked.pdf"], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
