"""Label tables, and the assignment of classes and patients to scans."""
