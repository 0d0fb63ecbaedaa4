from hptio.cli import main

main(prog_name="hptio")
