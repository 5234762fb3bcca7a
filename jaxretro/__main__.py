from jaxretro.cli import main

main()
