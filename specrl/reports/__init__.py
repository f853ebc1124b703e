"""Terminal tables and self-contained HTML pages."""
