from propc.cli import main

main()
