"""The files of a session: the uploads, the served directory and the saved document."""
