"""Reads packet captures, and tells who sent how much, in what rhythm, and in which of gloo's collectives.

packets.py turns a file into batches of TCP segments, flows.py follows each connection, gloo.py finds the
collectives in them, and rhythm.py finds the iterations. analyze.py runs all that in one pass, and stored.py does so
for the captures of a result. Only layer.py imports scapy, and none of the others imports it.
"""
