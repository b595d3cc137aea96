"""The guards of Linux: overlayfs in a user namespace, and a seccomp supervisor."""
