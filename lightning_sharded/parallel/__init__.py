"""Splitting the computation of one batch among several ranks. Each way has a folder."""
