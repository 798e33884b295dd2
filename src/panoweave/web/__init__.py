"""Local HTTP server and web client of `panoweave serve`. Requires the `web` extra."""
