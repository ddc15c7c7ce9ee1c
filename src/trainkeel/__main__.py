from trainkeel.cli import main

main()
