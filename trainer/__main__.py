from trainer.entry.cli import main

main()
