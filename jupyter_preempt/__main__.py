from .commands.tree import main

main()
