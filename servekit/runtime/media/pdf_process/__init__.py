"""The program that opens a PDF for media/pdf.py. It imports nothing else of servekit."""
