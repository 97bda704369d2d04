"""Stands in for psutil, on Linux."""

import os
from types import SimpleNamespace


def virtual_memory():
    page = os.sysconf("SC_PAGE_SIZE")
    total, free = os.sysconf("SC_PHYS_PAGES"), os.sysconf("SC_AVPHYS_PAGES")
    return SimpleNamespace(total=total * page, available=free * page)


def net_if_addrs():
    return {"lo": [SimpleNamespace(address="127.0.0.1")]}
