"""A pytest plugin that fails a test which leaves something behind. Turn it on with `-p ekiden.tools.leaks.plugin`."""
