"""From a volume to the network's input grid and lung mask."""
