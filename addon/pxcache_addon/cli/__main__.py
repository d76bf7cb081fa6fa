from pxcache_addon.cli import main

main(prog_name="pxcache")
