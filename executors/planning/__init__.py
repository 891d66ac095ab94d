"""From a program to a plan: claim, place, fuse and write."""
