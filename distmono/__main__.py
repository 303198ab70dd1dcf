from distmono.cli import main

main()
