from taut.cli.main import main

main()
