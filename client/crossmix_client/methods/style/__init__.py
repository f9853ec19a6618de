"""Measuring and transferring scanner style."""
