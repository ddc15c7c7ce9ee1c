"""`trainkeel dp`: the commands of DeePMD-kit's `dp` that DP-GEN and dpgen2 run, with its files."""
