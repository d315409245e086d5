from trtstack.cli import main

main()
