"""The self-contained page that `export html` writes."""
