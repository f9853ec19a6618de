"""The site's state directory: identity, secret and JSON stores."""
