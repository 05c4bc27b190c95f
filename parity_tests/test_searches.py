"""Every subject does what torch does in random programs. The machines are in harness/search/."""


def test_search(part, search):
    search(part)
