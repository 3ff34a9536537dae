"""Puts a queue into the kernel, and reads it back.

An `Attachment` keeps one queue at work on one interface. It builds the HTB tree (htb.py) over netlink, finds flows
from their packets (sniffer.py), and demotes them by their bytes (demotion.py) where the queue asks for that.
"""
