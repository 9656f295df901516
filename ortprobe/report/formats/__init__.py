"""A report as terminal text, JUnit XML or an HTML page. Import the format that you need."""
