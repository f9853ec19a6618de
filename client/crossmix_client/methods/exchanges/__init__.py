"""What a site shares with its peers before a stage, and the method that it builds from what they share."""
