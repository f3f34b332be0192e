"""Small real jobs for `hangscope demo` and the tests. Each runs alone, on Python 3.9 and later."""
