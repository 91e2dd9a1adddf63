from branchwise_cli.main import main

main()
