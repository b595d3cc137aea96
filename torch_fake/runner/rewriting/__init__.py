"""The rewriter, which keeps unknown numbers unknown where Python would make them plain."""
