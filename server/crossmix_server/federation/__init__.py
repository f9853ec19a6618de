"""Participants, quorum and the setup of each stage."""
