"""Results, and how they are shown: tables, advice and an HTML page."""
