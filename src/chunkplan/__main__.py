from chunkplan._cli import main

main()
