from eqfuse.cli import main

main()
