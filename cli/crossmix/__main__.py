"""`python -m crossmix`."""

from crossmix.main import main

main()
