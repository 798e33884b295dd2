"""The document of the web page and its edits."""
