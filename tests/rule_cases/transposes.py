from snippets import snippet

EXAMPLES = {
    "merge_transposes": [
        snippet("float[3,3,3] x", "t = Transpose <perm = [1, 0, 2]> (x)  y = Transpose <perm = [0, 2, 1]> (t)"),
    ],
    "transpose_as_view": [snippet("float[N,1,4] x", "y = Transpose <perm = [0, 2, 1]> (x)")],
}

NEAR_MISSES = {
    "transpose_as_view": [snippet("float[N,1,4] x", "y = Transpose <perm = [2, 1, 0]> (x)")],
}
