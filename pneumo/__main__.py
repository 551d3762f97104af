from pneumo.cli.app import main

main()
