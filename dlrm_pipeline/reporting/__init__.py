"""report.html, with its charts, its worst segments and the importance of each column."""
