"""Taking up a fit where its checkpoint left it: Lightning's loop state, loaders and schedulers."""
