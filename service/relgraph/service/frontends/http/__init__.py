"""The JSON API and the live page. A server imports this package only if --http-port is set."""
