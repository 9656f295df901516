"""A report as terminal text, JUnit XML, HTML, SARIF or Markdown. Import the format that you need."""
