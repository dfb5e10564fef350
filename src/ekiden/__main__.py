from ekiden.cli import main

main()
