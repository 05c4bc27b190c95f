from parity_tests.cli import main

main()
