"""From the files that a hospital exports to labelled grids of HU."""
