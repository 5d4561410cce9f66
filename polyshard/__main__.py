from polyshard.cli import main

main()
