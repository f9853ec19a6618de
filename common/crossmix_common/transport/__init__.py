"""HTTP and message framing between sites and the SuperLink."""
