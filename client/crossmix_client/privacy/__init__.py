"""The site's policy, its enforcement on every reply (`egress`), and the audit log."""
