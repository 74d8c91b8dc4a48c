from srt.cli import main

main()
