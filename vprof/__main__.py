from vprof.cli.main import main

main()
