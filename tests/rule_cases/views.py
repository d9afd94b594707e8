from snippets import snippet

EXAMPLES = {
    "merge_views": [
        snippet("float[N,2,6] x", "t = Reshape(x, a)  y = Reshape(t, b)", a=[0, 12], b=[0, 3, 4]),
        snippet("float[N,M] x", "t = Unsqueeze(x, a)  y = Unsqueeze(t, b)", a=[1], b=[2]),
        snippet("float[N,2,6] x", "t = Flatten <axis = 2> (x)  y = Reshape(t, b)", b=[-1, 4]),
    ],
}

NEAR_MISSES = {
    # A 0 in `s` would copy a size of `t`, which `x` does not have.
    "merge_views": [snippet("float[2,6] x, int64[2] s", "t = Reshape(x, a)  y = Reshape(t, s)", a=[3, 4])],
}
