from chain_client.cli.main import main

main()
